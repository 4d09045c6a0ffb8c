//! Hides the values of variables in whatever the server says.
//!
//! A message may quote a value after a parser has been at it: escaped, in another case, or cut at
//! a delimiter. Only whole values and whole parts are matched. If any stretch of one were, what a
//! reply hides would confirm a guess at it letter by letter.

use percent_encoding::percent_decode_str;
use serde_json::Value as Json;

use crate::db::driver::SecretUrl;

/// A shorter part of a value would be found in ordinary words.
const SHORTEST_PART: usize = 4;

/// What to hide, longest first, each with its variable's name.
pub struct Secrets(Vec<(String, String)>);

impl Secrets {
    /// Takes each variable's name and value.
    pub fn of(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let mut all = Vec::new();
        for (name, value) in variables {
            for part in parts(&value).into_iter().filter(|part| !part.is_empty()) {
                let decoded = percent_decode_str(&part).decode_utf8_lossy().into_owned();
                let spellings = [part.escape_debug().to_string(), decoded, part];
                all.extend(spellings.map(|spelling| (spelling, name.clone())));
            }
        }
        all.sort_by(|one, other| other.0.len().cmp(&one.0.len()).then_with(|| one.cmp(other)));
        all.dedup();
        Self(all)
    }

    /// Puts `${NAME}` wherever the text quotes a value.
    pub fn hide(&self, text: &str) -> String {
        let (mut shown, mut rest) = (Vec::with_capacity(text.len()), text.as_bytes());
        while let Some((&first, after)) = rest.split_first() {
            let found = self.0.iter().find_map(|(secret, name)| Some((strip(rest, secret)?, name)));
            match found {
                Some((_, name)) => shown.extend_from_slice(format!("${{{name}}}").as_bytes()),
                None => shown.push(first),
            }
            rest = found.map_or(after, |(after, _)| after);
        }
        String::from_utf8_lossy(&shown).into_owned()
    }

    /// The same for every string of a reply.
    pub fn hide_all(&self, json: &mut Json) {
        match json {
            Json::String(text) => *text = self.hide(text),
            Json::Array(all) => all.iter_mut().for_each(|one| self.hide_all(one)),
            Json::Object(all) => all.values_mut().for_each(|one| self.hide_all(one)),
            _ => {}
        }
    }
}

/// The value, and what parsers may leave of it. The words of an address are left to be shown, as
/// they are those of tables and jobs too.
fn parts(value: &str) -> Vec<String> {
    let mut parts = vec![value.to_owned()];
    if value.contains("://") {
        parts.push(SecretUrl::new(value).to_string());
        parts.extend(passwords(value).map(str::to_owned));
    } else if !value.starts_with('/') && !value.starts_with("projects/") {
        let words = value.split(|sign: char| !sign.is_alphanumeric() && !"._-".contains(sign));
        parts.extend(words.filter(|word| word.len() >= SHORTEST_PART).map(str::to_owned));
    }
    parts
}

/// What a URL has in a password's place: after its user, or as a parameter.
pub fn passwords(url: &str) -> impl Iterator<Item = &str> {
    let login = url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
    let after_user = login.and_then(|(login, _)| login.split_once(':')).map(|(_, rest)| rest);
    let parameters = url.split(['?', '&']).filter_map(|pair| pair.strip_prefix("password="));
    after_user.into_iter().chain(parameters).filter(|password| !password.is_empty())
}

/// What follows, if the text starts with the secret in any case and with any of it percent-encoded.
fn strip<'a>(text: &'a [u8], secret: &str) -> Option<&'a [u8]> {
    secret.bytes().try_fold(text, |text, byte| match text {
        [b'%', high, low, rest @ ..] if hex::decode([*high, *low]).is_ok_and(|it| it == [byte]) => {
            Some(rest)
        }
        [first, rest @ ..] if first.eq_ignore_ascii_case(&byte) => Some(rest),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hidden(value: &str, text: &str) -> String {
        Secrets::of([("V".to_owned(), value.to_owned())]).hide(text)
    }

    #[test]
    fn a_value_is_hidden_however_a_parser_has_left_it() {
        let value = "Open\"é@sesame/9";
        for text in [value, "open\\\"é@SESAME/9", "Open%22%C3%A9%40sesame/9", "sesame"] {
            assert_eq!(hidden(value, &format!("é {text}.")), "é ${V}.");
        }
        assert_eq!(hidden(value, "a sesam%"), "a sesam%");
        assert_eq!(hidden("", "nothing"), "nothing");
    }

    #[test]
    fn a_url_hides_its_place_and_password_but_not_its_words() {
        let url = "mysql://me:pass%20word@127.0.0.1:9/shop";
        assert_eq!(
            hidden(url, "job shop: mysql at 127.0.0.1:9/shop refused pass word"),
            "job shop: mysql at ${V} refused ${V}"
        );
    }
}
