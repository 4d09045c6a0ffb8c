//! `${NAME}` in a string.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// `%` stays, so that a password that is already escaped is not escaped again.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'%').remove(b'-').remove(b'_').remove(b'.');

pub enum Unexpanded {
    Unset(String),
    Malformed,
}

/// Replaces each `${NAME}`; `$${` is a plain `${`. A URL's password is escaped on its way in.
pub fn expand(
    text: &str,
    env: &mut dyn FnMut(&str) -> Option<String>,
) -> Result<String, Unexpanded> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let (name, after) = after.split_once('}').ok_or(Unexpanded::Malformed)?;
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        {
            return Err(Unexpanded::Malformed);
        }
        let value = env(name).ok_or_else(|| Unexpanded::Unset(name.to_owned()))?;
        if expanded.contains("://") && expanded.ends_with(':') && after.starts_with('@') {
            expanded.extend(utf8_percent_encode(&value, RESERVED));
        } else {
            expanded.push_str(&value);
        }
        rest = after;
    }
    Ok(expanded + rest)
}
