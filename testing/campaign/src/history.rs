//! What happened to each key, and the check of the promise against it.

use std::fmt;

/// All that the upstream, the clients and the operator saw of one key.
#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    /// The upstream's log: for each effect, the answer that it gave.
    pub(crate) effects: Vec<String>,
    /// How often the upstream reported failure, with no effect.
    pub(crate) failures: u32,
    /// The distinct successful answers that clients got.
    pub(crate) acknowledged: Vec<String>,
    /// An answer that no client should get.
    pub(crate) surprise: Option<String>,
    /// Its proxy answered after waiting in vain for the store, and was killed before the store was back.
    pub(crate) died_unstored: bool,
    pub(crate) end: End,
    pub(crate) is_listed_unknown: bool,
}

/// What the last pass found.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum End {
    Replayed(String),
    Unknown,
    #[default]
    Unsettled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Violation {
    EffectTwice,
    ResultLost,
    WrongAnswer,
    Unsettled,
}

impl Violation {
    pub(crate) const ALL: [Self; 4] =
        [Self::EffectTwice, Self::ResultLost, Self::WrongAnswer, Self::Unsettled];

    pub(crate) fn is_in(self, history: &History) -> bool {
        let replay = match &history.end {
            End::Replayed(answer) => Some(answer),
            End::Unknown | End::Unsettled => None,
        };
        match self {
            Self::EffectTwice => history.effects.len() > 1,
            Self::ResultLost if history.died_unstored && history.end == End::Unknown => false,
            Self::ResultLost => history.acknowledged.iter().any(|answer| Some(answer) != replay),
            Self::WrongAnswer => {
                let mut answers = history.acknowledged.iter().chain(replay);
                history.surprise.is_some() || answers.any(|answer| !history.effects.contains(answer))
            }
            Self::Unsettled => match history.end {
                End::Replayed(_) => history.is_listed_unknown,
                End::Unknown => !history.is_listed_unknown,
                End::Unsettled => true,
            },
        }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::EffectTwice => "effect twice",
            Self::ResultLost => "acknowledged result lost",
            Self::WrongAnswer => "wrong answer",
            Self::Unsettled => "not either done or listed as unknown",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Violation::{EffectTwice, ResultLost, Unsettled, WrongAnswer};
    use super::*;

    fn done() -> History {
        History {
            effects: vec!["a".into()],
            acknowledged: vec!["a".into()],
            end: End::Replayed("a".into()),
            ..History::default()
        }
    }

    fn unknown() -> History {
        History { acknowledged: vec![], end: End::Unknown, is_listed_unknown: true, ..done() }
    }

    fn violations(history: History) -> Vec<Violation> {
        Violation::ALL.into_iter().filter(|violation| violation.is_in(&history)).collect()
    }

    #[test]
    fn a_key_may_end_done_or_listed_as_unknown() {
        assert_eq!(violations(done()), []);
        assert_eq!(violations(unknown()), []);
        assert_eq!(violations(History { effects: vec![], ..unknown() }), []);
    }

    #[test]
    fn a_second_effect_is_caught() {
        assert_eq!(violations(History { effects: vec!["a".into(), "b".into()], ..done() }), [EffectTwice]);
    }

    #[test]
    fn an_acknowledged_result_must_be_replayed() {
        assert_eq!(violations(History { acknowledged: vec!["a".into()], ..unknown() }), [ResultLost]);
        let changed = History { end: End::Replayed("b".into()), ..done() };
        assert_eq!(violations(changed), [ResultLost, WrongAnswer]);
    }

    #[test]
    fn a_result_that_died_unstored_may_be_unknown_and_nothing_worse() {
        let doomed = History { acknowledged: vec!["a".into()], died_unstored: true, ..unknown() };
        assert_eq!(violations(doomed.clone()), []);
        assert_eq!(violations(History { effects: vec!["a".into(), "b".into()], ..doomed }), [EffectTwice]);
    }

    #[test]
    fn an_answer_must_be_that_of_the_keys_own_effect() {
        assert_eq!(violations(History { effects: vec!["b".into()], ..done() }), [WrongAnswer]);
        assert_eq!(violations(History { surprise: Some("422".into()), ..done() }), [WrongAnswer]);
    }

    #[test]
    fn the_listing_must_agree_with_the_answers() {
        assert_eq!(violations(History { is_listed_unknown: false, ..unknown() }), [Unsettled]);
        assert_eq!(violations(History { is_listed_unknown: true, ..done() }), [Unsettled]);
        assert_eq!(violations(History { end: End::Unsettled, ..unknown() }), [Unsettled]);
    }
}
