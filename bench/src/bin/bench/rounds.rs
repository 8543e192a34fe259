//! Runs variants in turn, several times, and compares their medians.

use std::collections::HashMap;

use crate::Options;
use crate::load::{Load, Sample};
use crate::report::{Table, median, time, whole};
use crate::rig::{Rig, Subject};

pub(crate) type Case = (Subject, Load);

/// A row of a table: a case, and the cases that it is set beside.
pub(crate) struct Row {
    label: String,
    case: Case,
    beside: Vec<(&'static str, Case)>,
}

impl Row {
    pub(crate) fn new(label: impl Into<String>, subject: Subject, load: Load) -> Self {
        Self { label: label.into(), case: (subject, load), beside: Vec::new() }
    }

    /// Sets it beside another subject under the same load. One that knows no keys gets new ones.
    pub(crate) fn beside(mut self, name: &'static str, subject: Subject) -> Self {
        let keys = if matches!(subject, Subject::Bare | Subject::BareActix | Subject::Nginx) {
            0
        } else {
            self.case.1.keys
        };
        self.beside.push((name, (subject, Load { keys, ..self.case.1 })));
        self
    }
}

pub(crate) struct Results {
    rows: Vec<Row>,
    samples: HashMap<Case, Vec<Sample>>,
}

pub(crate) fn run(rig: &Rig, options: &Options, mut rows: Vec<Row>) -> anyhow::Result<Results> {
    rows.retain(|row| row.label.contains(&options.only));
    let mut cases = Vec::new();
    for case in rows.iter().flat_map(|row| row.beside.iter().map(|(_, case)| *case).chain([row.case])) {
        if !cases.contains(&case) {
            cases.push(case);
        }
    }
    let mut samples: HashMap<Case, Vec<Sample>> = HashMap::new();
    for round in 1..=options.rounds {
        for &(subject, load) in &cases {
            let store = rig.fresh(subject.store())?;
            let sample = load.measure(&rig.start(subject, &store.url)?, options.seconds)?;
            eprintln!("round {round}: {:>8}/s  {subject:?}, {load:?}", whole(sample.rate()));
            samples.entry((subject, load)).or_default().push(sample);
        }
    }
    Ok(Results { rows, samples })
}

impl Results {
    pub(crate) fn rate(&self, case: Case) -> f64 {
        self.median(case, Sample::rate)
    }

    fn median(&self, case: Case, figure: impl Fn(&Sample) -> f64) -> f64 {
        median(self.samples.get(&case).into_iter().flatten().map(figure).collect())
    }

    /// The rows with several connections, by their rates.
    pub(crate) fn rates(&self) -> Table {
        let mut table = Table::new(["Path", "Requests/s", "p99", "Beside"]);
        for row in self.rows.iter().filter(|row| row.case.1.connections > 1) {
            let rate = self.rate(row.case);
            let ratio = |(name, case): &(&str, Case)| {
                format!("{:.2} × {name} ({})", rate / self.rate(*case), whole(self.rate(*case)))
            };
            let beside = row.beside.iter().map(ratio).collect::<Vec<_>>().join("; ");
            table.add([
                row.label.clone(),
                whole(rate),
                time(self.median(row.case, |sample| sample.p99)),
                beside,
            ]);
        }
        table
    }

    /// The rows with one connection, by their latencies.
    pub(crate) fn latencies(&self) -> Table {
        let mut table = Table::new(["One connection", "Median latency", "Beside"]);
        for row in self.rows.iter().filter(|row| row.case.1.connections == 1) {
            let latency = |case| self.median(case, |sample| sample.p50);
            let ratio = |(name, case): &(&str, Case)| {
                format!("{:.2} × {name} ({})", latency(row.case) / latency(*case), time(latency(*case)))
            };
            table.add([
                row.label.clone(),
                time(latency(row.case)),
                row.beside.iter().map(ratio).collect::<Vec<_>>().join("; "),
            ]);
        }
        table
    }
}
