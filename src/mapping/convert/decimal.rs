//! Decimal numbers as their digits, of any width.

/// Far beyond any column, and far from overflow.
const MAX_EXPONENT: i64 = 1 << 40;

/// `0.digits` times ten to the power of `point`, where the digits are `head` then `tail`, with no
/// zero at either end. Zero has no digits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Decimal<'a> {
    negative: bool,
    head: &'a str,
    tail: &'a str,
    point: i64,
}

impl<'a> Decimal<'a> {
    /// Reads digits with an optional sign, point and exponent.
    pub fn parse(text: &'a str) -> Option<Self> {
        let leading_digits =
            |text: &'a str| text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
        let (negative, unsigned) = split_sign(text);
        let (whole, rest) = leading_digits(unsigned);
        let (fraction, rest) = rest.strip_prefix('.').map_or(("", rest), leading_digits);
        if whole.is_empty() && fraction.is_empty() {
            return None;
        }
        let exponent = match rest {
            "" => 0,
            _ => {
                let (negative, digits) = split_sign(rest.strip_prefix(['e', 'E'])?);
                if digits.is_empty() || !leading_digits(digits).1.is_empty() {
                    return None;
                }
                let size = digits.parse().unwrap_or(MAX_EXPONENT).min(MAX_EXPONENT);
                if negative { -size } else { size }
            }
        };
        let (mut head, mut tail) = (whole.trim_start_matches('0'), fraction);
        let mut point = head.len() as i64 + exponent;
        if head.is_empty() {
            tail = fraction.trim_start_matches('0');
            point -= (fraction.len() - tail.len()) as i64;
        }
        tail = tail.trim_end_matches('0');
        if tail.is_empty() {
            head = head.trim_end_matches('0');
        }
        let number = Self { negative, head, tail, point };
        Some(if number.is_zero() { Self::default() } else { number })
    }

    pub fn is_zero(&self) -> bool {
        self.precision() == 0
    }

    /// Its significant digits.
    pub fn precision(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    /// Its digits before the point.
    pub fn whole_digits(&self) -> i64 {
        self.point.max(0)
    }

    /// Its digits after the point.
    pub fn scale(&self) -> i64 {
        (self.precision() as i64 - self.point).max(0)
    }

    /// Appends it without an exponent or needless zeros. The caller has bounded its width.
    pub fn write(&self, out: &mut String) {
        let zeros = |count: i64| std::iter::repeat_n('0', count.max(0) as usize);
        if self.negative {
            out.push('-');
        }
        if self.is_zero() {
            return out.push('0');
        }
        if self.point <= 0 {
            out.push_str("0.");
            out.extend(zeros(-self.point));
        }
        let start = out.len();
        out.push_str(self.head);
        out.push_str(self.tail);
        if self.scale() == 0 {
            out.extend(zeros(self.point - self.precision() as i64));
        } else if self.point > 0 {
            out.insert(start + self.point as usize, '.');
        }
    }

    /// The number with at most `scale` digits after the point; its digits are kept in `buffer`.
    /// A half goes away from zero if `nearest`; otherwise the rest is cut off.
    pub fn shorten<'b>(&self, scale: i64, nearest: bool, buffer: &'b mut String) -> Decimal<'b> {
        let Ok(kept) = usize::try_from(self.point + scale) else { return Decimal::default() };
        let mut point = self.point;
        buffer.clear();
        buffer.extend(self.digits().take(kept).map(char::from));
        if nearest && self.digits().nth(kept) >= Some(b'5') {
            buffer.truncate(buffer.trim_end_matches('9').len());
            let raised = buffer.pop().map(|last| char::from(last as u8 + 1));
            point += i64::from(raised.is_none());
            buffer.push(raised.unwrap_or('1'));
        }
        match buffer.trim_end_matches('0') {
            "" => Decimal::default(),
            head => Decimal { negative: self.negative, head, tail: "", point },
        }
    }

    fn digits(&self) -> impl Iterator<Item = u8> {
        self.head.bytes().chain(self.tail.bytes())
    }
}

impl PartialEq for Decimal<'_> {
    fn eq(&self, other: &Self) -> bool {
        (self.negative, self.point) == (other.negative, other.point)
            && self.digits().eq(other.digits())
    }
}

fn split_sign(text: &str) -> (bool, &str) {
    match text.strip_prefix('-') {
        Some(unsigned) => (true, unsigned),
        None => (false, text.strip_prefix('+').unwrap_or(text)),
    }
}
