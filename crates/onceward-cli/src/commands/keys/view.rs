//! Records as text.

use onceward::admin::{KeyInfo, KeyState};

use crate::commands::output::{Table, shown};

pub(super) fn name(info: &KeyInfo) -> String {
    match &*info.route {
        _ if info.key.is_empty() => format!("the record {}", info.id),
        "" => format!("{} ({})", shown(&info.key), shown(&info.operation)),
        route => format!("{} ({})", shown(&info.key), shown(route)),
    }
}

pub(super) fn heading() -> Vec<String> {
    ["KEY", "STATE", "ATTEMPT", "CLAIMED", "OPERATION", "ROUTE"].map(String::from).into()
}

pub(super) fn row(info: &KeyInfo) -> Vec<String> {
    let state = info.state.name().into();
    if info.key.is_empty() {
        return vec![format!("(unreadable; --id {})", info.id), state];
    }
    let (attempt, claimed) = (info.attempt.to_string(), info.claimed_at.to_string());
    vec![shown(&info.key), state, attempt, claimed, shown(&info.operation), shown(&info.route)]
}

pub(super) fn table(records: &[KeyInfo]) -> String {
    Table::default().render([heading()].into_iter().chain(records.iter().map(row)))
}

pub(super) fn details(info: &KeyInfo) -> String {
    let end = match info.state {
        KeyState::Running => "lease until",
        KeyState::Unknown => "unknown since",
        KeyState::Done => "completed",
        KeyState::Failed => "failed",
        KeyState::Released => "released",
    };
    let mut fields = vec![
        ("key", shown(&info.key)),
        ("id", info.id.to_string()),
        ("operation", shown(&info.operation)),
        ("route", shown(&info.route)),
        ("state", info.state.name().into()),
        ("attempt", info.attempt.to_string()),
        ("claimed", info.claimed_at.to_string()),
        (end, info.lease_until.to_string()),
        ("expires", info.expires_at.to_string()),
    ];
    fields.extend(info.finished_steps.iter().map(|step| ("finished step", shown(step))));
    fields.extend(info.open_steps.iter().map(|step| ("open step", shown(step))));
    fields.extend(info.encrypted.then(|| ("result", "encrypted".into())));
    fields.extend(info.unreadable.clone().map(|cause| ("unreadable", cause)));
    let filled = fields.into_iter().filter(|(_, value)| !value.is_empty());
    Table::default().render(filled.map(|(name, value)| vec![name.into(), value]))
}
