//! The built-in lists of headers and cookies.

use onceward_http::built_in_names;
use serde_json::Value;

const WIDTH: usize = 100;

pub(super) fn json() -> Value {
    built_in_names()
        .into_iter()
        .map(|(title, patterns)| (title.replace(' ', "_"), Value::from(patterns)))
        .collect()
}

pub(super) fn render() -> String {
    let section = |(title, patterns): (&str, Vec<&str>)| {
        let mut lines =
            vec![format!("Built in: {title} (* is any text, and ! marks an exception)"), " ".into()];
        for pattern in patterns {
            match lines.last_mut() {
                Some(line) if line.len() + pattern.len() < WIDTH => line.extend([" ", pattern]),
                _ => lines.push(format!("  {pattern}")),
            }
        }
        lines.join("\n") + "\n\n"
    };
    built_in_names().into_iter().map(section).collect()
}
