//! Tables in Markdown, and their place in the docs.

use std::fmt;

use anyhow::Context;

use crate::rig::repository;

pub(crate) struct Table(Vec<Vec<String>>);

impl Table {
    pub(crate) fn new(headings: impl IntoIterator<Item: ToString>) -> Self {
        let mut table = Self(Vec::new());
        table.add(headings);
        table.add(vec!["---"; table.0[0].len()]);
        table
    }

    pub(crate) fn add(&mut self, cells: impl IntoIterator<Item: ToString>) {
        self.0.push(cells.into_iter().map(|cell| cell.to_string()).collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|cells| writeln!(f, "| {} |", cells.join(" | ")))
    }
}

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Three significant digits, with commas.
pub(crate) fn whole(value: f64) -> String {
    let step = 10f64.powi((value.max(1.0).log10() as i32 - 2).max(0));
    let mut digits = format!("{:.0}", (value / step).round() * step);
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

/// A time that is given in microseconds, in the unit that suits it.
pub(crate) fn time(micros: f64) -> String {
    match micros {
        ..10.0 => format!("{micros:.1} µs"),
        ..1e3 => format!("{micros:.0} µs"),
        ..1e5 => format!("{:.1} ms", micros / 1e3),
        _ => format!("{} ms", whole(micros / 1e3)),
    }
}

pub(crate) fn megabytes(bytes: u64) -> String {
    format!("{} MB", whole(bytes as f64 / 1e6))
}

/// Replaces what stands between the suite's two marks in `docs/performance.md`.
pub(crate) fn write_section(suite: &str, text: &str) -> anyhow::Result<()> {
    let path = repository().join("docs/performance.md");
    let (page, opening, closing) =
        (std::fs::read_to_string(&path)?, format!("<!-- {suite} -->"), format!("<!-- /{suite} -->"));
    let marks = page.split_once(&opening).zip(page.split_once(&closing));
    let ((before, _), (_, after)) =
        marks.with_context(|| format!("docs/performance.md has no {opening} and {closing}"))?;
    Ok(std::fs::write(&path, format!("{before}{opening}\n{text}{closing}{after}"))?)
}
