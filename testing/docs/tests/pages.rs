//! What doctests can't check of the README and the manual.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Their paths from the root.
fn pages() -> impl Iterator<Item = String> {
    let names = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().file_name());
    let manual = names.map(|name| format!("docs/{}", name.display())).filter(|page| page.ends_with(".md"));
    manual.chain(["README.md".to_owned()])
}

fn parse(page: impl AsRef<Path>) -> Vec<Event<'static>> {
    let text = fs::read_to_string(root().join(page)).unwrap();
    Parser::new_ext(&text, Options::ENABLE_TABLES).map(Event::into_static).collect()
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let (mut anchors, mut text) = (Vec::new(), String::new());
    for event in parse(page) {
        match event {
            Event::Start(Tag::Heading { .. }) => text.clear(),
            Event::Text(part) | Event::Code(part) => text.push_str(&part),
            Event::End(TagEnd::Heading(_)) => {
                text.retain(|character| character.is_alphanumeric() || " -_".contains(character));
                anchors.push(text.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

fn resolves(page: &str, link: &str) -> bool {
    let page = root().join(page);
    let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if path.is_empty() { page } else { page.parent().unwrap().join(path) };
    target.exists() && (anchor.is_empty() || anchors(&target).iter().any(|known| known == anchor))
}

#[test]
fn every_page_is_a_doctest() {
    let included = include_str!("../src/lib.rs");
    let missing = Vec::from_iter(pages().filter(|page| !included.contains(&format!("\"{page}\""))));
    assert!(missing.is_empty(), "add these to testing/docs/src/lib.rs: {missing:?}");
}

#[test]
fn every_block_names_its_language_and_none_is_ignored() {
    for page in pages() {
        for event in parse(&page) {
            let Event::Start(Tag::CodeBlock(kind)) = event else { continue };
            let is_checked =
                matches!(&kind, CodeBlockKind::Fenced(info) if !info.is_empty() && !info.contains("ignore"));
            assert!(is_checked, "{page} has a block that is {kind:?}");
        }
    }
}

#[test]
fn relative_links_and_anchors_resolve() {
    let mut broken = Vec::new();
    for page in pages().chain(["CHANGELOG.md", "CONTRIBUTING.md"].map(String::from)) {
        for event in parse(&page) {
            if let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event
                && !dest_url.contains(':')
                && !resolves(&page, &dest_url)
            {
                broken.push(format!("{page}: {dest_url}"));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn a_missing_page_or_heading_is_a_broken_link() {
    assert!(resolves("docs/grpc.md", "http.md#the-layers-own-answers"));
    for link in ["absent.md", "http.md#absent", "#absent"] {
        assert!(!resolves("docs/grpc.md", link), "{link}");
    }
}
