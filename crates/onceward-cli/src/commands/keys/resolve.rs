//! `onceward keys resolve`.

use std::time::Duration;

use clap::Args;
use onceward::admin::{Filter, KeyInfo, KeyKind, KeyState};
use onceward::policy::{PolicyError, Settings, Size, Span};
use onceward::{Engine, Operation, Policy};
use onceward_http::proxy::RoutePatterns;
use onceward_proxy::Config;
use serde_json::json;

use super::answer::Answer;
use super::selection::request_line;
use super::target::Target;
use super::view;
use crate::commands::common::Common;
use crate::exit::{Exit, change_failed};
use crate::output::quoted;

#[derive(Args)]
pub(crate) struct Resolve {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    answer: Answer,
    /// Settle only this open step with --result; a retry goes on with the steps that are left
    #[arg(long, value_name = "NAME", conflicts_with_all = ["status", "ttl"])]
    step: Option<String>,
    /// How long retries get the answer [default: the config's ttl for the key's route]
    #[arg(long, value_name = "TIME", value_parser = ttl)]
    ttl: Option<Span>,
    /// Store the answer in the clear, although other results are encrypted
    #[arg(long)]
    unencrypted: bool,
    #[command(flatten)]
    common: Common,
}

fn ttl(text: &str) -> Result<Span, String> {
    let span: Span = text.parse()?;
    if span.0.as_millis() > 0 { Ok(span) } else { Err("it must be at least 1ms".into()) }
}

impl Resolve {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let (engine, config, mut output) = self.common.open().await?;
        let info = self.target.one(&engine, &config).await?;
        // It may have been written by a later version, and its retries are refused whatever is stored in it.
        if let Some(cause) = &info.unreadable {
            return Err(Exit::Refused.because(format!("the record can't be read: {cause}")));
        }
        require_right_kind(&info, &self.answer, self.step.as_deref())?;

        let operation = Operation::new(&engine, &info.operation, settings_for(&info, &engine, &config)?);
        let limit = operation.settings().response_limit;
        let (stored, size) = self.answer.into_stored(limit)?;
        if size > 0 && !operation.stores(size) {
            return Err(Exit::Refused.because(if operation.settings().store_body {
                format!("the answer is over limits.response ({}) or the store's own limit", Size(limit))
            } else {
                "store_body is false for this key, so its answer may have no body".into()
            }));
        }
        if !self.unencrypted && !config.encrypts() && has_encrypted_results(&engine).await? {
            return Err(Exit::Refused.because(
                "results in this namespace are encrypted, and no key is set here; give the application's \
                 ONCEWARD_ENCRYPTION_KEYS or --encryption-key-file, or else --unencrypted",
            ));
        }

        let name = view::name(&info);
        if let Some(step) = self.step {
            engine.admin().resolve_step(&info, &step, &stored).await.map_err(change_failed)?;
            let open = Vec::from_iter(info.open_steps.iter().filter(|open| **open != step));
            let next = match &open[..] {
                [] => "a retry goes on from there".into(),
                open => format!("still open are {open:?}"),
            };
            let text = format!("Resolved the step {} of {name}: {next}.", quoted(&step));
            return output.report(json!({ "resolved": info, "step": step, "open_steps": open }), text);
        }
        let ttl = self.ttl.unwrap_or_else(|| ttl_for(&info, operation.settings()));
        engine.admin().resolve(&info, &stored, ttl.0).await.map_err(change_failed)?;
        let text = format!("Resolved {name}: retries get this answer for {ttl}.");
        output.report(json!({ "resolved": info, "ttl": ttl }), text)
    }
}

/// An answer of the wrong kind would make each retry fail as unreadable.
fn require_right_kind(info: &KeyInfo, answer: &Answer, step: Option<&str>) -> anyhow::Result<()> {
    let problem = match (step, request_line(info).is_some(), answer.is_response()) {
        (None, true, false) => {
            "this is a request's record; give its response with --status and --body".into()
        }
        (None, false, true) => {
            format!("this is a record of {}, not of a request; give its --result", quoted(&info.operation))
        }
        _ => return Ok(()),
    };
    Err(Exit::Refused.because(problem))
}

/// The settings of the key's route, which is matched just as the proxy does.
fn settings_for(info: &KeyInfo, engine: &Engine, config: &Config) -> anyhow::Result<Settings> {
    let mut settings = engine.policies().resolve("defaults", &Policy::new())?;
    let Some((_, path)) = request_line(info) else { return Ok(settings) };
    let is_complete = info.route.len() < onceward::raw::Request::MAX_ROUTE_LENGTH;
    let (mut patterns, mut routes) = (RoutePatterns::default(), Vec::new());
    for route in &config.routes {
        let place = format!("route {:?}", route.path);
        let own = engine.policies().resolve(&place, &route.policy)?;
        patterns.push(&route.path, own.enabled).map_err(|problem| PolicyError::new(place, problem))?;
        routes.push(own);
    }
    if !is_complete {
        // A path that was cut short may be any route's, and only too short a ttl can lead to a second run.
        settings.ttl = routes.iter().map(|route| route.ttl).fold(settings.ttl, Duration::max);
    } else if let Some(index) = patterns.find(path) {
        settings = routes.swap_remove(index);
    }
    Ok(settings)
}

/// A ttl that is set in code is not in the config. An unknown record shows it where it is over a week, and an
/// inbox's is a week by default.
fn ttl_for(info: &KeyInfo, settings: &Settings) -> Span {
    let kept = info.expires_at.since(info.lease_until);
    let is_telling =
        kept > Settings::UNKNOWN_RETENTION + Duration::from_secs(1) || info.kind() == KeyKind::Event;
    if is_telling { settings.ttl.max(kept) } else { settings.ttl }.into()
}

/// Looks at a sample of records. This check exists because an operator's shell often lacks the application's keys.
async fn has_encrypted_results(engine: &Engine) -> anyhow::Result<bool> {
    let done = Filter { state: Some(KeyState::Done), ..Filter::default() };
    Ok(engine.admin().list(&done, None, 100).await?.keys.iter().any(|info| info.encrypted))
}
