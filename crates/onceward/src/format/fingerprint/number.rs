//! A JSON number by its exact decimal value.
//!
//! It is spelt in plain decimals with no needless zero or sign, as most senders write it anyway. One that would then
//! have more than 32 characters after its sign, or more than 6 zeros between its point and its significant digits, is
//! spelt as those digits, `e`, and the power of ten. A `;` ends both.

const MAX_PLAIN: usize = 32;
/// It keeps a short exponent from growing into a long spelling.
const MAX_ZEROS: usize = 6;
/// Of a number's characters, only `e` and `E` have this bit.
const LETTERS: u128 = u128::from_le_bytes([0x40; 16]);

/// Writes the valid JSON number in the first `length` bytes of `rest`. It takes at most twice the room of the
/// text, and gives `None` for an exponent beyond 128 bits.
#[inline]
pub(super) fn write(rest: &[u8], length: usize, out: &mut Vec<u8>) -> Option<()> {
    // A window of a fixed size is tested and copied with no loop, whose end would be guessed wrong.
    if let Some(window) = rest.first_chunk()
        && length <= first_letter(window)
    {
        let (start, plain) = (out.len(), without_needless_zeros(&window[..length]));
        let unsigned = plain.strip_prefix(b"-").unwrap_or(plain);
        if plain != b"-0" && !unsigned.ends_with(b"0000000") && !unsigned.starts_with(b"0.0000000") {
            out.extend_from_slice(window);
            out.truncate(start + plain.len());
            out.push(b';');
            return Some(());
        }
    }
    respell(&rest[..length], out)
}

/// The place of the first byte that may be a letter, or the window's end.
#[inline]
fn first_letter(window: &[u8; MAX_PLAIN]) -> usize {
    let in_half = |half: usize| {
        let bytes = u128::from_le_bytes(std::array::from_fn(|at| window[16 * half + at]));
        (bytes & LETTERS).trailing_zeros() as usize / 8
    };
    let first = in_half(0);
    first + if first == 16 { in_half(1) } else { 0 }
}

#[inline]
fn without_needless_zeros(mut text: &[u8]) -> &[u8] {
    if text.ends_with(b"0") && text.contains(&b'.') {
        while let [rest @ .., b'0'] = text {
            text = rest;
        }
        return text.strip_suffix(b".").unwrap_or(text);
    }
    text
}

fn respell(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let (mantissa, exponent) = split(unsigned, |byte| byte > b'9');
    let exponent: i128 = if exponent.is_empty() { 0 } else { str::from_utf8(exponent).ok()?.parse().ok()? };
    let (whole, fraction) = split(mantissa, |byte| byte == b'.');

    out.extend_from_slice(&text[..text.len() - unsigned.len()]);
    let start = out.len();
    let whole = if whole == b"0" { &[] } else { whole };
    let leading_zeros = fraction.iter().take_while(|digit| whole.is_empty() && **digit == b'0').count();
    out.extend_from_slice(whole);
    out.extend_from_slice(&fraction[leading_zeros..]);
    let trailing_zeros = out[start..].iter().rev().take_while(|digit| **digit == b'0').count();
    out.truncate(out.len() - trailing_zeros);
    let digits = out.len() - start;
    if digits == 0 {
        out.truncate(start - (text.len() - unsigned.len()));
        out.extend_from_slice(b"0;");
        return Some(());
    }

    let power = exponent.checked_add(trailing_zeros as i128 - fraction.len() as i128)?;
    let places = usize::try_from(power.unsigned_abs()).unwrap_or(usize::MAX);
    match power {
        0.. if places <= MAX_ZEROS && digits + places <= MAX_PLAIN => out.resize(out.len() + places, b'0'),
        ..0 if places < digits && digits < MAX_PLAIN => out.insert(out.len() - places, b'.'),
        ..0 if (digits..=digits + MAX_ZEROS).contains(&places) && places + 2 <= MAX_PLAIN => {
            let moved = start + 2 + places - digits;
            out.resize(moved + digits, 0);
            out.copy_within(start..start + digits, moved);
            out[start..moved].fill(b'0');
            out[start + 1] = b'.';
        }
        _ => {
            out.push(b'e');
            out.extend_from_slice(itoa::Buffer::new().format(power).as_bytes());
        }
    }
    out.push(b';');
    Some(())
}

/// What is before and after the first such byte. If there is none, all is before.
fn split(text: &[u8], is_mark: impl Fn(u8) -> bool) -> (&[u8], &[u8]) {
    text.iter().position(|byte| is_mark(*byte)).map_or((text, &[]), |at| (&text[..at], &text[at + 1..]))
}
