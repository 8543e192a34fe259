//! A payment, and what makes one valid. Each field is echoed as it was sent.

use rust_decimal::Decimal;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Payment {
    pub(crate) payment_id: String,
    pub(crate) customer_id: Field<String>,
    pub(crate) currency: Field<String>,
    pub(crate) sum: Field<Decimal>,
    pub(crate) created_at: String,
    pub(crate) updated_at: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object with customerId, currency and sum")]
struct Request {
    #[serde(deserialize_with = "customer_id")]
    customer_id: Field<String>,
    #[serde(deserialize_with = "currency")]
    currency: Field<String>,
    #[serde(deserialize_with = "sum")]
    sum: Field<Decimal>,
}

impl Payment {
    pub(crate) fn from_request(body: &[u8]) -> serde_json::Result<Self> {
        let Request { customer_id, currency, sum } = serde_json::from_slice(body)?;
        let (payment_id, now) = (uuid::Uuid::new_v4().to_string(), format!("{:.3}", jiff::Timestamp::now()));
        Ok(Self { payment_id, customer_id, currency, sum, created_at: now.clone(), updated_at: now })
    }
}

/// A field's value, and its JSON text, so that no number passes through a float.
pub(crate) struct Field<T> {
    pub(crate) value: T,
    sent: Box<RawValue>,
}

impl<T> Serialize for Field<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.sent.serialize(serializer)
    }
}

/// Reads a field from the contents of a string or the text of a number.
fn field<'de, D: Deserializer<'de>, T>(
    json: D,
    rule: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Field<T>, D::Error> {
    let sent = Box::<RawValue>::deserialize(json)?;
    let is_number = sent.get().starts_with(|first: char| first == '-' || first.is_ascii_digit());
    let text = if is_number { Some(sent.get().to_owned()) } else { serde_json::from_str(sent.get()).ok() };
    let value = text.and_then(|text| parse(text.trim())).ok_or_else(|| D::Error::custom(rule))?;
    Ok(Field { value, sent })
}

fn customer_id<'de, D: Deserializer<'de>>(json: D) -> Result<Field<String>, D::Error> {
    field(json, "customerId must have 1 to 255 printable characters", |id| {
        ((1..=255).contains(&id.chars().count()) && !id.contains(char::is_control)).then(|| id.to_owned())
    })
}

fn currency<'de, D: Deserializer<'de>>(json: D) -> Result<Field<String>, D::Error> {
    field(json, "currency must be a three-letter code, such as EUR", |code| {
        (code.len() == 3 && code.bytes().all(|byte| byte.is_ascii_alphabetic())).then(|| code.to_uppercase())
    })
}

fn sum<'de, D: Deserializer<'de>>(json: D) -> Result<Field<Decimal>, D::Error> {
    field(json, "sum must be a number above zero with 28 digits at most, such as 19.90", |sum| {
        let exact = match sum.split_once(['e', 'E']) {
            // `from_scientific` alone would round away the digits that it has no room for.
            Some((digits, _)) => Decimal::from_str_exact(digits).and_then(|_| Decimal::from_scientific(sum)),
            None => Decimal::from_str_exact(sum),
        };
        exact.ok().filter(|sum| *sum > Decimal::ZERO)
    })
}
