//! The digits that Spanner prints for a float in a JSON document.
//!
//! Spanner refuses a number unless it prints the same again. It prints with Loitsch's Grisu2, which
//! for about one float in a thousand gives more digits than the shortest form, and so differs from
//! Rust's own printing: 297.3344693281405 is refused, and 297.33446932814047 is not.

use std::sync::LazyLock;

const FIRST_POWER: i32 = -300;
const POWER_STEP: i32 = 8;

/// Every eighth power of ten, as a 64-bit significand and its binary exponent.
static POWERS: LazyLock<Vec<(u64, i32)>> =
    LazyLock::new(|| (FIRST_POWER..=324).step_by(POWER_STEP as usize).map(power_of_ten).collect());

/// Works with 120 bits, so that the errors of all steps stay far below the 64 that are kept.
fn power_of_ten(power: i32) -> (u64, i32) {
    let (mut bits, mut exponent) = (1_u128 << 119, -119);
    for _ in 0..power.abs() {
        bits = if power > 0 { bits * 160 } else { (bits << 4) / 10 };
        let excess = 8 - bits.leading_zeros() as i32;
        (bits, exponent) = (bits >> excess, exponent + excess - 4);
    }
    (((bits + (1 << 55)) >> 56) as u64, exponent + 56)
}

/// A finite float, as whole digits and an exponent: `15e-1`.
pub fn print(float: f64) -> String {
    let (digits, exponent) = if float == 0.0 { (0, 0) } else { digits(float.abs()) };
    format!("{}{digits}e{exponent}", if float < 0.0 { "-" } else { "" })
}

fn digits(float: f64) -> (u64, i32) {
    let (biased, fraction) = ((float.to_bits() >> 52) as i32, float.to_bits() & ((1 << 52) - 1));
    let significand = if biased == 0 { fraction } else { fraction | 1 << 52 };
    // The float and the midpoints to its neighbours, in quarters of its last place.
    let below = if fraction == 0 && biased > 1 { 1 } else { 2 };
    let [low, exact, high] = [4 * significand - below, 4 * significand, 4 * significand + 2];
    let shift = high.leading_zeros();
    let exponent = biased.max(1) - 1_077 - shift as i32;

    // Scaled so that the whole part fits 32 bits; 78,913 / 2^18 is log10(2).
    let wanted = -61 - exponent;
    let power = wanted * 78_913 / (1 << 18) + i32::from(wanted > 0);
    let index = (power - FIRST_POWER + POWER_STEP - 1) / POWER_STEP;
    let (factor, factor_exponent) = POWERS[index as usize];
    let scale = |bits: u64| (u128::from(bits << shift) * u128::from(factor) + (1 << 63)) >> 64;
    let (low, exact, high) = (scale(low) + 1, scale(exact), scale(high) - 1);
    let one = 1_u128 << -(exponent + factor_exponent + 64);

    // Takes digits of the upper bound until what they leave out fits between the bounds.
    let place = (high / one).ilog10();
    let (mut unit, mut exponent) = (one * 10_u128.pow(place), place as i32);
    let (mut digits, mut rest, mut width, mut above) = (0, high, high - low, high - exact);
    loop {
        (digits, rest) = (digits * 10 + (rest / unit) as u64, rest % unit);
        if rest <= width {
            break;
        }
        exponent -= 1;
        if unit > one {
            unit /= 10;
        } else {
            (rest, width, above) = (rest * 10, width * 10, above * 10);
        }
    }
    // Then steps down while that comes closer to the float.
    while rest < above && width - rest >= unit && (rest + unit).abs_diff(above) < above - rest {
        (digits, rest) = (digits - 1, rest + unit);
    }
    (digits, exponent - FIRST_POWER - index * POWER_STEP)
}
