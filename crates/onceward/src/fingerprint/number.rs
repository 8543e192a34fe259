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
    let (mut exponent, mut in_fraction, mut fraction_digits) = (0i128, false, 0i64);
    for (index, &byte) in unsigned.iter().enumerate() {
        match byte {
            b'.' => in_fraction = true,
            b'e' | b'E' => {
                exponent = str::from_utf8(&unsigned[index + 1..]).ok()?.parse().ok()?;
                break;
            }
            digit => {
                fraction_digits += i64::from(in_fraction);
                if digit != b'0' || out.len() > start + 1 {
                    out.push(digit);
                }
            }
        }
    }
    if out.len() == start + 1 {
        out[start] = b'+';
    } else {
        let zeros = out.iter().rev().take_while(|digit| **digit == b'0').count();
        out.truncate(out.len() - zeros);
        match exponent.checked_add(i128::from(zeros as i64 - fraction_digits))? {
            0 => {}
            power @ 1..=9 => out.extend_from_slice(&[b'e', b'0' + power as u8]),
            power @ -9..=-1 => out.extend_from_slice(&[b'e', b'-', b'0' + power.unsigned_abs() as u8]),
            power => {
                out.push(b'e');
                out.extend_from_slice(itoa::Buffer::new().format(power).as_bytes());
            }
        }
    }
    out.push(b';');
    Some(())
}
