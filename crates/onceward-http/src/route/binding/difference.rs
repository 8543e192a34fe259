//! Finds the headers and cookies that differ between a request and its retry, and logs their names.

use onceward::Refusal;

use super::digests::{ABSENT, Binding, Name};
use super::rules::{HeaderRules, Role};

/// The names that count and differ.
#[derive(Default)]
pub(crate) struct Difference {
    headers: Vec<String>,
    cookies: Vec<String>,
    /// The settings that would let the retry pass.
    ignore_headers: Vec<String>,
    ignore_cookies: Vec<String>,
    /// Whether some of them may name the caller.
    names_caller: bool,
    /// Whether some differ that had no room for a digest of their own.
    has_more: bool,
}

impl Difference {
    /// With `is_scoped`, both are known to come from one caller.
    pub(crate) fn between(
        first: &Binding<'_>,
        retry: &Binding<'_>,
        rules: &HeaderRules,
        is_scoped: bool,
    ) -> Option<Self> {
        let only_in_retry = retry.digests.iter().filter(|(name, _)| first.get(*name).is_none());
        let mut difference = None::<Self>;
        for &(name, _) in first.digests.iter().chain(only_in_retry) {
            let before = first.get(name);
            // The first request was made under settings that ignored this header, so its value is not known.
            let was_ignored =
                before.is_none() && rules.unignored.iter().any(|header| Name::of_header(header) == name);
            if was_ignored || before.unwrap_or(ABSENT) == retry.get(name).unwrap_or(ABSENT) {
                continue;
            }
            let role = match name {
                Name::Cookie(name) => rules.of_cookie(name),
                Name::MoreListed => Role::Account,
                Name::MoreUnlisted => Role::Unlisted,
                header => rules.of_header(header.text()),
            };
            let names_caller = !is_scoped && rules.names_caller(role);
            if names_caller || matches!(role, Role::Request | Role::Account) {
                let difference = difference.get_or_insert_default();
                difference.names_caller |= names_caller;
                difference.add(name, role != Role::Credential && !rules.asks_for(name.text()));
            }
        }
        difference
    }

    fn add(&mut self, name: Name<'_>, can_be_ignored: bool) {
        let (differing, ignorable) = match name {
            Name::MoreListed | Name::MoreUnlisted => return self.has_more = true,
            Name::Cookie(_) => (&mut self.cookies, &mut self.ignore_cookies),
            _ => (&mut self.headers, &mut self.ignore_headers),
        };
        let text = String::from_utf8_lossy(name.text()).into_owned();
        ignorable.extend(can_be_ignored.then(|| text.clone()));
        differing.push(text);
    }

    pub(crate) fn refusal(&self) -> Refusal {
        if self.names_caller { Refusal::CallerMismatch } else { Refusal::RequestMismatch }
    }

    pub(crate) fn log(&self, route: &str, key: &str) {
        let settings = [("ignore_headers", &self.ignore_headers), ("ignore_cookies", &self.ignore_cookies)];
        let settings = settings.iter().filter(|(_, names)| !names.is_empty());
        let mut remedy =
            Vec::from_iter(settings.map(|(setting, names)| format!("{setting} = {names:?}"))).join(" and ");
        if !remedy.is_empty() {
            remedy = format!(
                ". If they can't tell two callers or requests apart, set {remedy}; for credentials that change, set a scope"
            );
        }
        let (headers, cookies, more) = (&self.headers, &self.cookies, self.has_more.then_some(true));
        tracing::warn!(
            ?route,
            ?key,
            ?headers,
            ?cookies,
            more,
            "a retry was refused because headers or cookies differ{remedy}"
        );
    }
}
