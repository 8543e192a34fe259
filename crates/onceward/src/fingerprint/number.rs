//! A JSON number by its exact decimal value.

/// Writes the value of a valid JSON number as `+` or `-`, its digits without leading and trailing zeros, the power of
/// ten unless that is 0, and `;`. Zero is `+;`. It costs no more than the text, and gives `None` for an exponent
/// beyond 128 bits.
#[inline]
pub(super) fn write(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let (sign, unsigned) = match text {
        [b'-', rest @ ..] => (b'-', rest),
        _ => (b'+', text),
    };
    let start = out.len();
    out.push(sign);
    out.extend_from_slice(unsigned);
    // One pass in place, with no branch on a digit's value: numbers are short, and a wrong guess costs more than that.
    let digits = &mut out[start + 1..];
    let (mut kept, mut significant, mut point, mut end) = (0, 0, unsigned.len(), unsigned.len());
    for (index, &byte) in unsigned.iter().enumerate() {
        if byte > b'9' {
            end = index;
            break;
        }
        digits[kept] = byte;
        point = if byte == b'.' { index + 1 } else { point };
        kept += usize::from((byte > b'0') | ((byte == b'0') & (kept > 0)));
        significant = if byte > b'0' { kept } else { significant };
    }
    out.truncate(start + 1 + significant);
    let shift = (kept - significant) as i64 - end.saturating_sub(point) as i64;
    let exponent: i128 = match unsigned.get(end + 1..) {
        Some(exponent) => str::from_utf8(exponent).ok()?.parse().ok()?,
        None => 0,
    };
    if significant == 0 {
        out[start] = b'+';
        out.push(b';');
        return Some(());
    }
    match exponent.checked_add(shift.into())? {
        0 => out.push(b';'),
        power @ 1..=9 => out.extend_from_slice(&[b'e', b'0' + power as u8, b';']),
        power @ -9..=-1 => out.extend_from_slice(&[b'e', b'-', b'0' + power.unsigned_abs() as u8, b';']),
        power => {
            out.push(b'e');
            out.extend_from_slice(itoa::Buffer::new().format(power).as_bytes());
            out.push(b';');
        }
    }
    Some(())
}
