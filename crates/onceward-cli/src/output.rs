//! What commands print.
//!
//! Keys, routes and step names come from callers, so they are escaped and can't send control codes to a terminal.

use std::fmt::{Display, Write as _};
use std::io::{ErrorKind, Write};

use anyhow::Context;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

/// Standard output. A closed pipe is not an error.
pub(crate) struct Output {
    pub(crate) is_json: bool,
    is_closed: bool,
}

impl Output {
    pub(crate) fn new(is_json: bool) -> Self {
        Self { is_json, is_closed: false }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub(crate) fn print(&mut self, text: impl Display) -> anyhow::Result<()> {
        self.verbatim(escape_unprintable(&text.to_string()))
    }

    /// Prints without escaping. Use it only for text that no caller has supplied.
    pub(crate) fn verbatim(&mut self, bytes: impl AsRef<[u8]>) -> anyhow::Result<()> {
        let mut stdout = std::io::stdout().lock();
        match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => self.is_closed = true,
            written => written.context("can't write the output")?,
        }
        Ok(())
    }

    /// Prints the form that was asked for, and a line break.
    pub(crate) fn report(&mut self, json: impl Serialize, text: impl Display) -> anyhow::Result<()> {
        let form = if self.is_json { serde_json::to_string(&json)? } else { text.to_string() };
        self.print(format_args!("{}\n", form.trim_end()))
    }
}

/// Unlike `eprint!`, this does not panic if standard error is closed.
pub(crate) fn print_stderr(text: impl Display) {
    let _ = std::io::stderr().write_all(escape_unprintable(&text.to_string()).as_bytes());
}

/// Escapes every unprintable character except line breaks, including bidi controls. JSON stays valid.
pub(crate) fn escape_unprintable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character == '\n' || is_printable(character) {
            safe.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(safe, "\\u{unit:04x}");
            }
        }
    }
    safe
}

fn is_printable(character: char) -> bool {
    matches!(character, '"' | '\'' | '\\') || character.escape_debug().len() == 1
}

/// Shows a caller's text as a JSON string if it could be misread otherwise. Commands accept that form as a key.
pub(crate) fn quoted(text: &str) -> String {
    let has_clear_edges = !text.starts_with('"') && text.trim() == text && !text.contains("  ");
    if has_clear_edges && text.chars().all(is_printable) {
        text.into()
    } else {
        escape_unprintable(&serde_json::Value::from(text).to_string())
    }
}

/// `1 key`, `2 keys`.
pub(crate) fn pluralize(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Lines up rows. Columns only grow, so that a table can be printed page by page.
#[derive(Default)]
pub(crate) struct Table(Vec<usize>);

impl Table {
    /// One long key must not push all other rows off the screen.
    const MAX_COLUMN_WIDTH: usize = 64;

    pub(crate) fn render(&mut self, rows: impl IntoIterator<Item = Vec<String>>) -> String {
        let rows = Vec::from_iter(rows);
        for row in &rows {
            self.0.resize(self.0.len().max(row.len()), 0);
            for (width, cell) in
                self.0.iter_mut().zip(row).filter(|(_, cell)| cell.width() <= Self::MAX_COLUMN_WIDTH)
            {
                *width = cell.width().max(*width);
            }
        }
        let mut text = String::new();
        for row in &rows {
            let pad = |(cell, width): (&String, &usize)| {
                format!("{cell}{}", " ".repeat(width.saturating_sub(cell.width()) + 2))
            };
            text += row.iter().zip(&self.0).map(pad).collect::<String>().trim_end();
            text.push('\n');
        }
        text
    }
}
