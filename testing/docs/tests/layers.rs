//! In each published crate, modules import in one direction, as `docs/architecture.md` says.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

type Module = Vec<String>;
type Sources = BTreeMap<Module, String>;

fn read_modules(folder: &Path, module: &Module, found: &mut Sources) {
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let is_root = matches!(name, "mod" | "lib" | "main");
        let child = Vec::from_iter(module.iter().cloned().chain((!is_root).then(|| name.to_owned())));
        if path.is_dir() {
            read_modules(&path, &child, found);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            found.insert(child, std::fs::read_to_string(path).unwrap());
        }
    }
}

/// Each path that starts at `crate` or `super`, with its braces expanded.
fn paths(source: &str) -> Vec<Module> {
    let lines = source.lines().take_while(|line| *line != "#[cfg(test)]");
    let code = Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with("//"))).join(" ");
    let code = code.replace("pub(in crate::", "pub(").replace("::", " :: ");
    let is_mark = |c: char| !(c.is_alphanumeric() || "_$:".contains(c));
    let spaced =
        String::from_iter(code.chars().map(|c| if is_mark(c) { format!(" {c} ") } else { c.into() }));
    let (mut tokens, mut found) = (spaced.split_whitespace().peekable(), Vec::new());
    while let Some(token) = tokens.next() {
        if matches!(token, "crate" | "super") && tokens.peek() == Some(&"::") {
            expand(vec![token.into()], &mut tokens, &mut found);
        }
    }
    found
}

fn expand(
    mut path: Module,
    tokens: &mut std::iter::Peekable<std::str::SplitWhitespace>,
    found: &mut Vec<Module>,
) {
    while tokens.next_if_eq(&"::").is_some() {
        if tokens.next_if_eq(&"{").is_none() {
            path.extend(tokens.next().map(String::from));
            continue;
        }
        while let Some(token) = tokens.next().filter(|token| *token != "}") {
            match token {
                "," => {}
                "as" => _ = tokens.next(),
                name => expand([&path[..], &[name.into()]].concat(), tokens, found),
            }
        }
        return;
    }
    found.push(path);
}

/// An import from a module's own parent is a circle too, since the parent declares the module.
fn violations(sources: &Sources) -> BTreeSet<String> {
    let (mut edges, mut found) = (BTreeSet::new(), BTreeSet::new());
    for (module, path) in
        sources.iter().flat_map(|(module, text)| paths(text).into_iter().map(move |path| (module, path)))
    {
        let ups = path.iter().take_while(|name| *name == "super").count();
        let mut target = if ups == 0 {
            path[1..].to_vec()
        } else {
            [&module[..module.len() - ups], &path[ups..]].concat()
        };
        while !sources.contains_key(&target) {
            target.pop();
        }
        let shared = module.iter().zip(&target).take_while(|(one, other)| one == other).count();
        if shared == target.len() && shared < module.len() {
            found.insert(format!("{} imports {} from above", module.join("::"), path.join("::")));
        } else if shared < module.len() {
            edges.insert((module[..=shared].join("::"), target[..=shared].join("::")));
        }
    }
    // Whatever can't be peeled off from either end lies on a circle, or between two.
    loop {
        let (importers, imported): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
        let before = edges.len();
        edges.retain(|(from, to)| imported.contains(from) && importers.contains(to));
        if edges.len() == before {
            return found
                .into_iter()
                .chain(edges.iter().map(|(from, to)| format!("circle: {from} -> {to}")))
                .collect();
        }
    }
}

#[test]
fn no_published_crate_has_an_import_circle() {
    let mut all = Vec::new();
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../crates")).unwrap() {
        let (entry, mut sources) = (entry.unwrap(), Sources::new());
        read_modules(&entry.path().join("src"), &Module::new(), &mut sources);
        all.extend(
            violations(&sources)
                .iter()
                .map(|violation| format!("{}: {violation}", entry.file_name().display())),
        );
    }
    assert!(all.is_empty(), "\n{}", all.join("\n"));
}

#[test]
fn a_circle_and_an_import_from_above_are_found() {
    let check = |inner: &str| {
        let sources = [("", ""), ("a", "use crate::{b::{X, y}};"), ("b", ""), ("b c", inner)];
        violations(
            &sources
                .map(|(path, text)| (path.split_whitespace().map(String::from).collect(), text.into()))
                .into(),
        )
    };
    let counts = ["// crate::a", "fn f() { super::super::a::g() }", "use crate::Z;", "use super::X;"];
    assert_eq!(counts.map(|inner| check(inner).len()), [0, 2, 1, 1]);
}
