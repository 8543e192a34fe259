//! Spellings of one value agree, and different values differ.

use std::collections::{BTreeMap, HashMap};

use onceward::Fingerprint;
use onceward::fingerprint::{Hasher, Selection};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

pub(crate) fn of_json(text: &str) -> Fingerprint {
    selected(text, &Selection::default())
}

fn selected(text: &str, selection: &Selection) -> Fingerprint {
    let mut hasher = Hasher::new();
    hasher.json(text.as_bytes(), selection);
    hasher.finish()
}

/// Each JSON value has one form here. A number is digits with no trailing zero, and a power of ten.
#[derive(Clone, Debug, PartialEq)]
enum Value {
    Word(&'static str),
    Number(i128, i32),
    Text(String),
    List(Vec<Value>),
    Object(BTreeMap<String, Value>),
}

fn value() -> impl Strategy<Value = Value> {
    let digits =
        prop_oneof![-3..3i128, (0..3i128).prop_map(|n| (1 << 53) + n), any::<i64>().prop_map(i128::from)];
    let number = (digits, -12..12i32).prop_map(|(digits, power)| match digits {
        0 => Value::Number(0, 0),
        _ => Value::Number(digits + i128::from(digits % 10 == 0), power),
    });
    let text = prop_oneof![8 => "[1a\"\\\\ é🦀\\x00]{0,2}", 1 => "x{500,520}", 1 => "x{1000,1030}"];
    let word = prop::sample::select(vec!["null", "true", "false"]);
    prop_oneof![word.prop_map(Value::Word), number, text.prop_map(Value::Text)].prop_recursive(4, 24, 4, |inner| {
        let name = "(longprefix)?[abé\\x00]{0,1}";
        prop_oneof![1 => vec(inner.clone(), 0..4).prop_map(Value::List), 2 => btree_map(name, inner, 0..5).prop_map(Value::Object)]
    })
}

/// Writes values with the order, spacing, escapes and exponents that its seed gives.
struct Speller(u64);

impl Speller {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }

    fn spell(&mut self, value: &Value) -> String {
        let text = match value {
            Value::Word(word) => (*word).into(),
            Value::Number(digits, power) => self.number(*digits, *power),
            Value::Text(text) => self.text(text),
            Value::List(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(|item| self.spell(item))).join(","))
            }
            Value::Object(members) => {
                let mut shuffled = Vec::new();
                for (name, value) in members {
                    let member = format!("{}:{}", self.text(name), self.spell(value));
                    shuffled.insert(self.below(shuffled.len() + 1), member);
                }
                format!("{{{}}}", shuffled.join(","))
            }
        };
        let spaces = ["", " ", "\r\n\t"];
        format!("{}{text}{}", spaces[self.below(3)], spaces[self.below(3)])
    }

    fn number(&mut self, digits: i128, power: i32) -> String {
        let (zeros, decimals) = (self.below(4), self.below(5));
        let sign = if digits < 0 || (digits == 0 && zeros == 1) { "-" } else { "" };
        let mut text = format!("{:01$}", digits.abs() * 10i128.pow(zeros as u32), decimals + 1);
        if decimals > 0 {
            text.insert(text.len() - decimals, '.');
        }
        match (power - zeros as i32 + decimals as i32, self.below(2)) {
            (0, 0) => format!("{sign}{text}"),
            (power, 0) => format!("{sign}{text}e{power}"),
            (power, _) => format!("{sign}{text}E{power:+04}"),
        }
    }

    fn text(&mut self, text: &str) -> String {
        let spelt = text.chars().map(|letter| match letter {
            'x' | 'a' | 'é' | '🦀' | ' ' if self.below(2) == 0 => letter.to_string(),
            _ => letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
        });
        format!("\"{}\"", spelt.collect::<String>())
    }
}

/// What is left of `value` under one path, by the plain rule.
fn prune(value: &Value, path: &[&str], includes: bool) -> Value {
    match value {
        Value::List(items) => Value::List(items.iter().map(|item| prune(item, path, includes)).collect()),
        Value::Object(members) => {
            let left = members.iter().filter_map(|(name, value)| {
                let value = match (name == path[0], &path[1..]) {
                    (false, _) => Some(value.clone()).filter(|_| !includes),
                    (true, []) => Some(value.clone()).filter(|_| includes),
                    (true, rest) => {
                        Some(prune(value, rest, includes)).filter(|left| *left != Value::Object([].into()))
                    }
                };
                Some((name.clone(), value?))
            });
            Value::Object(left.collect())
        }
        other => other.clone(),
    }
}

/// Changes the part of `value` that the speller picks.
fn alter(value: &mut Value, speller: &mut Speller) {
    match value {
        Value::List(items) if !items.is_empty() => {
            let index = speller.below(items.len());
            alter(&mut items[index], speller);
        }
        Value::Object(members) if !members.is_empty() => {
            let index = speller.below(members.len());
            alter(members.values_mut().nth(index).unwrap(), speller);
        }
        Value::Number(digits, power) if *digits != 0 && speller.below(2) == 0 => *power += 1,
        Value::Number(digits, _) if *digits != 0 => *digits = -*digits,
        Value::Text(text) => text.push(' '),
        other => *other = Value::List(vec![other.clone()]),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn spellings_of_one_value_agree(value in value(), seed: u64) {
        let mut speller = Speller(seed);
        prop_assert_eq!(of_json(&speller.spell(&value)), of_json(&speller.spell(&value)));
    }

    #[test]
    fn different_values_differ(one in value(), other in value(), seed: u64) {
        let (mut speller, mut altered) = (Speller(seed), one.clone());
        alter(&mut altered, &mut speller);
        let [of_one, of_other, of_altered] = [&one, &other, &altered].map(|value| of_json(&speller.spell(value)));
        prop_assert_eq!(of_one == of_other, one == other);
        prop_assert_ne!(of_one, of_altered);
    }

    #[test]
    fn a_selection_counts_as_the_value_without_the_rest(
        value in value(), path in "[ab](\\.[ab]){0,2}", includes: bool, seed: u64,
    ) {
        let (mut speller, left) = (Speller(seed), prune(&value, &Vec::from_iter(path.split('.')), includes));
        let selection = if includes { Selection::include([path]) } else { Selection::exclude([path]) };
        prop_assert_eq!(selected(&speller.spell(&value), &selection), of_json(&speller.spell(&left)));
    }

    #[test]
    fn what_is_not_json_counts_by_its_bytes(text in r#"[\[\]{}:,"\\0-2eE+.\- anultr]{0,12}"#) {
        let is_json = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
        prop_assert!(of_json(&text) == Fingerprint::of_bytes(&text) || is_json);
    }
}

#[test]
fn numbers_are_compared_by_exact_decimal_value() {
    for same in
        [["100", "100.0", "1e2"], ["0", "-0.0", "0e99"], ["1e999999999", "10e999999998", "0.1e1000000000"]]
    {
        assert_eq!(same.map(of_json), [same[0]; 3].map(of_json));
    }
    for (one, other) in
        [("9007199254740992", "9007199254740993"), ("0.1", "0.10000000000000001"), ("1", "\"1\"")]
    {
        assert_ne!(of_json(one), of_json(other));
    }
}

#[test]
fn a_number_in_plain_decimals_is_the_same_at_any_length_and_place() {
    let mut seen = std::collections::HashSet::new();
    let lengths_and_powers = (1..36).flat_map(|length| (-36..36_i32).map(move |power| (length, power)));
    for (sign, (length, power)) in lengths_and_powers.flat_map(|number| [("", number), ("-", number)]) {
        let (digits, places) = ("7".repeat(length), power.unsigned_abs() as usize);
        let mut plain = if power < 0 {
            format!("{digits:0>0$}", places + 1)
        } else {
            digits.clone() + &"0".repeat(places)
        };
        plain.insert(plain.len() - if power < 0 { places } else { 0 }, '.');
        let expected = of_json(&format!("{sign}{digits}e{power}"));
        // Near the end of a body, numbers are read another way.
        for (zeros, tail) in ["", "0", "000"].into_iter().flat_map(|zeros| [(zeros, 0), (zeros, 40)]) {
            let text =
                format!("{sign}{}{}", format!("{plain}{zeros}").trim_end_matches('.'), " ".repeat(tail));
            assert_eq!(of_json(&text), expected, "{text}");
        }
        assert!(seen.insert(expected.as_bytes().to_vec()), "{plain}");
    }
    for zero in ["-0", "-0.00", "0.0", "-0e5"] {
        assert_eq!(of_json(&format!("{zero:40}")), of_json("0"));
    }
}

#[test]
fn a_body_that_is_invalid_repeats_a_member_or_is_too_deep_counts_whole() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    for text in [
        "",
        "{\"a\":1} x",
        "NaN",
        r#"{"a":1,"a":1}"#,
        r#"{"b":{"c":1,"\u0063":2}}"#,
        &nested(129),
        &nested(99_999),
    ] {
        assert_eq!(selected(text, &Selection::include(["a"])), Fingerprint::of_bytes(text));
    }
    assert_eq!(of_json(&nested(128)), of_json(&format!(" {}", nested(128))));
}

#[test]
fn paths_pass_through_arrays_and_match_form_fields_by_their_full_name() {
    let skus = Selection::include(["items.sku"]);
    let order =
        |sku, note| selected(&format!(r#"{{"items":[{{"sku":{sku},"note":{note}}}],"at":{note}}}"#), &skus);
    assert_eq!(order(1, 1), order(1, 2));
    assert_ne!(order(1, 1), order(2, 1));
    assert_eq!(
        [&b"items.sku"[..], b"items", b"sku"].map(|name| skus.counts_field(name)),
        [true, false, false]
    );
}

#[test]
fn normalized_ignores_only_white_space_outside_strings() {
    let normalized = |text: &str| {
        let mut hasher = Hasher::new();
        hasher.normalized(text.as_bytes());
        hasher.finish()
    };
    assert_eq!(normalized(r#"[ "a\\" , 1 ]"#), normalized(r#"["a\\",1]"#));
    assert_ne!(normalized(r#"["a\" b"]"#), normalized(r#"["a\"b"]"#));
    assert_ne!(normalized("1.0"), normalized("1"));
}

#[test]
fn a_maps_order_plays_no_part() {
    let map = || HashMap::<u32, u32>::from_iter((0..300).map(|number| (number, number)));
    assert_eq!(Fingerprint::of(&map()).unwrap(), Fingerprint::of(&map()).unwrap());
}
