//! Which parts of a body count: the dotted paths of `include` or `exclude`.

/// The parts of a body that count in its fingerprint. By default, all.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    includes: bool,
    paths: Vec<String>,
    tree: Node,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Node {
    /// A path ends here.
    named: bool,
    children: Vec<(String, Node)>,
}

/// How a JSON value counts.
#[derive(Clone, Copy)]
pub(super) enum Part<'a> {
    Whole,
    Nothing,
    /// It lies on the way to a named path.
    Some {
        includes: bool,
        node: &'a Node,
    },
}

impl Selection {
    /// Only these dotted paths count.
    pub fn include(paths: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { includes: true, ..Self::exclude(paths) }
    }

    /// All but these dotted paths count.
    pub fn exclude(paths: impl IntoIterator<Item: Into<String>>) -> Self {
        let paths: Vec<String> = paths.into_iter().map(Into::into).collect();
        let mut tree = Node::default();
        for path in &paths {
            path.split('.').fold(&mut tree, Node::child_mut).named = true;
        }
        Self { includes: false, paths, tree }
    }

    /// Whether the whole body counts.
    pub(crate) fn is_everything(&self) -> bool {
        !self.includes && self.paths.is_empty()
    }

    /// Whether the form field with this full name counts.
    pub fn counts_field(&self, name: &[u8]) -> bool {
        self.paths.iter().any(|path| path.as_bytes() == name) == self.includes
    }

    pub(super) fn root(&self) -> Part<'_> {
        if self.is_everything() {
            Part::Whole
        } else {
            Part::Some { includes: self.includes, node: &self.tree }
        }
    }
}

impl Node {
    fn child_mut(&mut self, name: &str) -> &mut Self {
        let index = self.children.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
            self.children.push((name.into(), Self::default()));
            self.children.len() - 1
        });
        &mut self.children[index].1
    }
}

impl Part<'_> {
    /// How the member `name` of this value counts.
    #[inline]
    pub(super) fn member(self, name: &str) -> Self {
        let Self::Some { includes, node } = self else { return self };
        let counts = |counts| if counts { Self::Whole } else { Self::Nothing };
        match node.children.iter().find(|(known, _)| known == name) {
            Some((_, child)) if child.named => counts(includes),
            Some((_, child)) => Self::Some { includes, node: child },
            None => counts(!includes),
        }
    }
}
