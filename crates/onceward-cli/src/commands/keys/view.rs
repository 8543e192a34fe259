//! Records as text.

use onceward::admin::{KeyInfo, KeyState};

use crate::output::{Table, quoted};

pub(super) fn name(info: &KeyInfo) -> String {
    match &*info.route {
        _ if info.key.is_empty() => format!("the record {}", info.id),
        "" => format!("{} ({})", quoted(&info.key), quoted(&info.operation)),
        route => format!("{} ({})", quoted(&info.key), quoted(route)),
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
    vec![quoted(&info.key), state, attempt, claimed, quoted(&info.operation), quoted(&info.route)]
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
        ("key", quoted(&info.key)),
        ("id", info.id.to_string()),
        ("operation", quoted(&info.operation)),
        ("route", quoted(&info.route)),
        ("state", info.state.name().into()),
        ("attempt", info.attempt.to_string()),
        ("claimed", info.claimed_at.to_string()),
        (end, info.lease_until.to_string()),
        ("expires", info.expires_at.to_string()),
    ];
    fields.extend(info.finished_steps.iter().map(|step| ("finished step", quoted(step))));
    fields.extend(info.open_steps.iter().map(|step| ("open step", quoted(step))));
    fields.extend(info.encrypted.then(|| ("result", "encrypted".into())));
    fields.extend(info.unreadable.clone().map(|cause| ("unreadable", cause)));
    let filled = fields.into_iter().filter(|(_, value)| !value.is_empty());
    Table::default().render(filled.map(|(name, value)| vec![name.into(), value]))
}
