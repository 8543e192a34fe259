//! The answer that an operator gives for a key. It can't be changed later, so likely mistakes are refused.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Context;
use bytes::Bytes;
use clap::Args;
use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use onceward::raw::Stored;
use serde_json::value::RawValue;

use crate::exit::Exit;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Args)]
#[command(group = clap::ArgGroup::new("answer").required(true).args(["status", "result"]))]
pub(super) struct Answer {
    /// For a request: the response's status
    #[arg(long, value_parser = status)]
    status: Option<StatusCode>,
    /// The response's body. JSON gets a JSON content type, unless --header gives one
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "result")]
    body: Option<String>,
    /// Take the body from this file, or from standard input if it is -
    #[arg(long, value_name = "FILE", conflicts_with_all = ["body", "result"])]
    body_file: Option<PathBuf>,
    /// A header of the response; may be repeated
    #[arg(long, short = 'H', value_name = "NAME: VALUE", value_parser = header, conflicts_with = "result")]
    header: Vec<(HeaderName, HeaderValue)>,
    /// For a function or a step: the value that it would have returned; null for an event
    #[arg(long, value_name = "JSON", allow_negative_numbers = true, value_parser = json)]
    result: Option<String>,
}

fn status(text: &str) -> Result<StatusCode, &'static str> {
    let status = text.trim().parse().ok().filter(|status: &StatusCode| (200..600).contains(&status.as_u16()));
    status.ok_or("a status is from 200 to 599")
}

fn header(line: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let parse = |(name, value): (&str, &str)| name.trim().parse().ok().zip(value.trim().parse().ok());
    line.split_once(':').and_then(parse).ok_or("write a header on one line, as 'Location: /payments/7'")
}

/// Keeps the text, since a number may have more digits than a float.
fn json(text: &str) -> Result<String, String> {
    let raw = serde_json::from_str::<&RawValue>(text);
    raw.map(|raw| raw.get().into())
        .map_err(|error| format!("it is not JSON ({error}); a string needs its quotes"))
}

impl Answer {
    pub(super) fn is_response(&self) -> bool {
        self.status.is_some()
    }

    /// Returns the result to store, and the size that counts against `limit`. At most `limit + 1` bytes are read.
    pub(super) fn into_stored(self, limit: usize) -> anyhow::Result<(Stored, usize)> {
        let Some(status) = self.status else {
            let result = Bytes::from(self.result.unwrap_or_default());
            return Ok((Stored::Value(result.clone()), result.len()));
        };
        let body = match &self.body_file {
            Some(path) => read(path, limit).with_context(|| format!("--body-file {}", path.display()))?,
            None => self.body.unwrap_or_default().into(),
        };
        let size = body.len();
        if size > 0 && matches!(status.as_u16(), 204 | 205 | 304) {
            return Err(Exit::Usage.because(format!("a response with the status {status} has no body")));
        }
        let mut response = Response::new(body);
        *response.status_mut() = status;
        for (name, value) in self.header {
            response.headers_mut().try_append(name, value)?;
        }
        if (1..=limit).contains(&size) && !response.headers().contains_key(header::CONTENT_TYPE) {
            let content_type = HeaderValue::from_static(content_type(response.body_mut())?);
            response.headers_mut().try_insert(header::CONTENT_TYPE, content_type)?;
        }
        Ok((onceward_http::stored_response(&response), size))
    }
}

fn read(path: &Path, limit: usize) -> anyhow::Result<Bytes> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut body = Vec::new();
    source.take(limit as u64 + 1).read_to_end(&mut body)?;
    anyhow::ensure!(!body.is_empty(), "it is empty; for a response with no body, leave the flag out");
    Ok(body.into())
}

/// Takes an editor's byte-order mark off JSON, since clients' parsers refuse it.
fn content_type(body: &mut Bytes) -> anyhow::Result<&'static str> {
    let text = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
    match serde_json::from_slice::<&RawValue>(text) {
        Ok(_) => {
            *body = body.slice_ref(text);
            Ok("application/json")
        }
        Err(error) if matches!(text.trim_ascii_start(), [b'{' | b'[', ..]) => Err(Exit::Usage.because(format!(
            "the body starts like JSON but is not ({error}); mend it, or name its type with --header 'Content-Type: …'"
        ))),
        Err(_) if str::from_utf8(text).is_ok() => Ok("text/plain; charset=utf-8"),
        Err(_) => Err(Exit::Usage
            .because("the body is not UTF-8 text; save it as that, or name its type with --header 'Content-Type: …'")),
    }
}
