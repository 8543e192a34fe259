//! One spelling for each JSON value.
//!
//! The spelling is binary: `n`, `t`, `f`; a number as in [`number`]; `"`, length and UTF-8; `[`, items, `]`; and `{`,
//! members sorted by name, `}`, where a member is a string and a value.

use jiter::{Jiter, Peek};
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use super::number;
use super::selection::{Part, Selection};

const MAX_DEPTH: usize = 128;
/// An object whose members take more is spelt as `#` and their SHA-256. Otherwise sorting would copy the innermost
/// bytes once for each level around them.
const MAX_INLINE_OBJECT: usize = 1024;
/// A longer string value is spelt as `$` and its SHA-256, which spares it the copy.
const MAX_INLINE_STRING: usize = 512;

/// The canonical spelling of the selected parts, unless the body is invalid, repeats a member or is too deep.
pub(super) fn canonical(body: &[u8], selection: &Selection) -> Option<Vec<u8>> {
    let mut writer = Writer {
        body,
        parser: Jiter::new(body),
        out: Vec::with_capacity(body.len() + body.len().min(MAX_INLINE_OBJECT) + 16),
        members: SmallVec::new(),
    };
    let first = writer.parser.peek().ok()?;
    writer.value(first, selection.root(), 0)?;
    writer.parser.finish().ok()?;
    Some(writer.out)
}

struct Writer<'a> {
    body: &'a [u8],
    parser: Jiter<'a>,
    out: Vec<u8>,
    /// The members so far of all open objects.
    members: SmallVec<[Member; 24]>,
}

/// A member's place in the output. One that does not count is empty, and keeps its name to find repeats.
#[derive(Clone, Copy)]
struct Member {
    /// The name's first bytes, which settle most comparisons.
    prefix: u64,
    name_start: usize,
    name_end: usize,
    start: usize,
    end: usize,
}

impl Writer<'_> {
    #[inline(always)]
    fn value(&mut self, peek: Peek, part: Part<'_>, depth: usize) -> Option<()> {
        match peek {
            Peek::String => match self.parser.known_str().ok()? {
                text if text.len() <= MAX_INLINE_STRING => write_string(text, &mut self.out),
                text => {
                    self.out.push(b'$');
                    self.out.extend_from_slice(&Sha256::digest(text));
                }
            },
            Peek::Array | Peek::Object if depth == MAX_DEPTH => return None,
            Peek::Array => self.array(part, depth + 1)?,
            Peek::Object => self.object(part, depth + 1)?,
            Peek::Null => {
                self.parser.known_null().ok()?;
                self.out.push(b'n');
            }
            Peek::True | Peek::False => {
                self.out.push(if self.parser.known_bool(peek).ok()? { b't' } else { b'f' })
            }
            _ => {
                let rest = self.body.get(self.parser.current_index()..)?;
                number::write(rest, self.parser.known_number_bytes(peek).ok()?.len(), &mut self.out)?
            }
        }
        Some(())
    }

    fn array(&mut self, part: Part<'_>, depth: usize) -> Option<()> {
        self.out.push(b'[');
        let mut next = self.parser.known_array().ok()?;
        while let Some(peek) = next {
            self.value(peek, part, depth)?;
            next = self.parser.array_step().ok()?;
        }
        self.out.push(b']');
        Some(())
    }

    fn object(&mut self, part: Part<'_>, depth: usize) -> Option<()> {
        let (opening, first_member) = (self.out.len(), self.members.len());
        self.out.push(b'{');
        let mut next = self.parser.known_object().ok()?;
        while let Some(name) = next {
            let (start, part) = (self.out.len(), part.member(name));
            write_string(name, &mut self.out);
            let (name_start, name_end) = (self.out.len() - name.len(), self.out.len());
            let prefix = prefix_of(name.as_bytes());
            let peek = self.parser.peek().ok()?;
            self.value(peek, part, depth)?;
            let counts = match part {
                Part::Whole => true,
                Part::Nothing => false,
                // A retry that adds `meta.traceId` may have had no `meta` before.
                Part::Some { .. } => self.out[name_end..] != *b"{}",
            };
            let end = if counts { self.out.len() } else { start };
            self.members.push(Member { prefix, name_start, name_end, start, end });
            next = self.parser.next_key().ok()?;
        }
        self.close_object(opening, first_member)
    }

    /// Puts the members after `opening` in order.
    fn close_object(&mut self, opening: usize, first_member: usize) -> Option<()> {
        let (out, members) = (&mut self.out, &mut self.members[first_member..]);
        let name = |member: &Member| &out[member.name_start..member.name_end];
        let order = |a: &Member, b: &Member| a.prefix.cmp(&b.prefix).then_with(|| name(a).cmp(name(b)));
        let in_order = members.is_sorted_by(|a, b| order(a, b).is_lt());
        if !in_order {
            members.sort_unstable_by(order);
            if members.windows(2).any(|pair| order(&pair[0], &pair[1]).is_eq()) {
                return None;
            }
        }
        let written_end = out.len();
        let size: usize = members.iter().map(|member| member.end - member.start).sum();
        if size > MAX_INLINE_OBJECT {
            let mut digest = Sha256::new();
            members.iter().for_each(|member| digest.update(&out[member.start..member.end]));
            out.truncate(opening);
            out.push(b'#');
            out.extend_from_slice(&digest.finalize());
        } else {
            if !in_order || opening + 1 + size < written_end {
                members.iter().for_each(|member| out.extend_from_within(member.start..member.end));
                out.copy_within(written_end.., opening + 1);
                out.truncate(opening + 1 + size);
            }
            out.push(b'}');
        }
        self.members.truncate(first_member);
        Some(())
    }
}

#[inline]
fn write_string(text: &str, out: &mut Vec<u8>) {
    with_prefix(b'"', text.len(), |prefix| out.extend_from_slice(prefix));
    out.extend_from_slice(text.as_bytes());
}

#[inline]
fn prefix_of(name: &[u8]) -> u64 {
    match name.first_chunk() {
        Some(first) => u64::from_be_bytes(*first),
        None => name
            .iter()
            .enumerate()
            .fold(0, |prefix, (index, byte)| prefix | u64::from(*byte) << (56 - 8 * index)),
    }
}

/// Gives `write` a tag and a length in LEB128: most lengths take one byte, and fewer bytes mean fewer SHA-256 blocks.
#[inline(always)]
pub(super) fn with_prefix(tag: u8, mut length: usize, mut write: impl FnMut(&[u8])) {
    if length < 0x80 {
        return write(&[tag, length as u8]);
    }
    write(&[tag]);
    while length >= 0x80 {
        write(&[length as u8 | 0x80]);
        length >>= 7;
    }
    write(&[length as u8]);
}
