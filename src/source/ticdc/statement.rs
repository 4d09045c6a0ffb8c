//! As much of TiDB's DDL as it takes to tell what a statement leaves alone.

use std::iter::Peekable;
use std::str::Chars;

use crate::format::ticdc::is_same_name;

#[derive(Clone, Debug, PartialEq)]
enum Token {
    /// A keyword, a number, a bare name or a mark.
    Word(String),
    /// In backticks.
    Name(String),
    /// A string, or all that a pair of parentheses holds.
    Literal,
}

/// A table's database, if it is given, and its name.
pub type TableName = (Option<String>, String);

/// One of the things that an `ALTER TABLE` does.
#[derive(Debug, PartialEq)]
pub enum Clause {
    /// It touches no value.
    Harmless,
    /// A column that is `NULL` in every row.
    AddsEmpty(String),
    /// Only the column's two definitions tell what it does.
    Modifies,
    Unknown,
}

/// How the clauses start that are about indexes, constraints and options, or only remove a column.
const HARMLESS: [&str; 17] = [
    "ADD CHECK",
    "ADD CONSTRAINT",
    "ADD FOREIGN KEY",
    "ADD FULLTEXT",
    "ADD INDEX",
    "ADD KEY",
    "ADD PRIMARY KEY",
    "ADD UNIQUE",
    "ALGORITHM",
    "ALTER",
    "AUTO_INCREMENT",
    "COMMENT",
    "DROP",
    "LOCK",
    "RENAME INDEX",
    "RENAME KEY",
    "SHARD_ROW_ID_BITS",
];
/// Any of these gives a new column a value in the rows that are there.
const FILLING: [&str; 7] =
    ["AS", "AUTO_INCREMENT", "AUTO_RANDOM", "NOT", "PRIMARY", "SERIAL", "STORED"];

pub struct Statement(Vec<Token>);

#[derive(Clone, Copy)]
struct Cursor<'a>(&'a [Token]);

impl Statement {
    pub fn new(query: &str) -> Self {
        let (mut tokens, mut depth, mut letters) = (Vec::new(), 0_usize, query.chars().peekable());
        while let Some(token) = next_token(&mut letters) {
            match &token {
                Token::Word(mark) if mark == "(" => depth += 1,
                Token::Word(mark) if mark == ")" => {
                    depth = depth.saturating_sub(1);
                    tokens.extend((depth == 0).then_some(Token::Literal));
                }
                _ => tokens.extend((depth == 0).then_some(token)),
            }
        }
        Self(tokens)
    }

    /// The parts between its commas and semicolons.
    fn parts(&self) -> impl Iterator<Item = Cursor<'_>> {
        let parts = self.0.split(|token| token.is(",") || token.is(";"));
        parts.filter(|part| !part.is_empty()).map(Cursor)
    }

    pub fn clauses(&self) -> Vec<Clause> {
        let clause = |(index, mut part): (usize, Cursor<'_>)| {
            let is_start = part.take("ALTER TABLE") && part.table().is_some();
            if is_start || index > 0 { part.clause() } else { Clause::Unknown }
        };
        self.parts().enumerate().map(clause).collect()
    }

    /// Each table that it renames, with its new name.
    pub fn renames(&self) -> Vec<(TableName, TableName)> {
        let rename = |mut part: Cursor<'_>| {
            let is_alter = part.take("ALTER TABLE");
            _ = part.take("RENAME TABLE") || part.take("RENAME TABLES");
            let old = part.table()?;
            (!is_alter || part.take("RENAME")).then_some(())?;
            (part.take("TO") || part.take("AS") || is_alter).then_some(())?;
            Some((old, part.table()?))
        };
        self.parts().filter_map(rename).collect()
    }

    /// Whether it drops a column of this name, or renames one.
    pub fn gives_up(&self, column: &str) -> bool {
        (0..self.0.len()).any(|start| {
            let mut rest = Cursor(&self.0[start..]);
            let is_verb = ["DROP", "CHANGE", "RENAME"].iter().any(|verb| rest.take(verb));
            is_verb && rest.column().is_some_and(|name| is_same_name(name, column))
        })
    }
}

impl Token {
    fn is(&self, word: &str) -> bool {
        matches!(self, Self::Word(own) if own.eq_ignore_ascii_case(word))
    }
}

impl<'a> Cursor<'a> {
    /// Moves past `words` if they come next.
    fn take(&mut self, words: &str) -> bool {
        let mut rest = self.0.iter();
        let is_next = words.split(' ').all(|word| rest.next().is_some_and(|next| next.is(word)));
        if is_next {
            self.0 = rest.as_slice();
        }
        is_next
    }

    fn name(&mut self) -> Option<&'a str> {
        match self.0.split_off_first()? {
            Token::Word(name) | Token::Name(name) => Some(name),
            Token::Literal => None,
        }
    }

    fn table(&mut self) -> Option<TableName> {
        let first = self.name()?.to_owned();
        Some(if self.take(".") { (Some(first), self.name()?.to_owned()) } else { (None, first) })
    }

    fn column(&mut self) -> Option<&'a str> {
        self.take("COLUMN");
        _ = self.take("IF NOT EXISTS") || self.take("IF EXISTS");
        self.name()
    }

    fn clause(mut self) -> Clause {
        if self.0.iter().any(|token| token.is("PARTITION")) {
            Clause::Unknown
        } else if HARMLESS.iter().any(|start| self.take(start)) {
            Clause::Harmless
        } else if self.take("MODIFY") {
            Clause::Modifies
        } else if self.take("CHANGE") {
            match (self.column(), self.name()) {
                (Some(old), Some(new)) if is_same_name(old, new) => Clause::Modifies,
                _ => Clause::Unknown,
            }
        } else if self.take("ADD")
            && let Some(name) = self.column()
            && !self.fills()
        {
            Clause::AddsEmpty(name.to_owned())
        } else {
            Clause::Unknown
        }
    }

    /// Whether the rest of a column's definition gives it anything but `NULL`.
    fn fills(self) -> bool {
        self.0.iter().enumerate().any(|(at, token)| {
            let is_default = token.is("DEFAULT") && !Self(&self.0[at..]).take("DEFAULT NULL");
            is_default || FILLING.iter().any(|word| token.is(word))
        })
    }
}

fn next_token(letters: &mut Peekable<Chars<'_>>) -> Option<Token> {
    let is_word = |letter: &char| letter.is_alphanumeric() || matches!(letter, '_' | '$');
    loop {
        let mut text = String::new();
        match letters.next()? {
            letter if letter.is_whitespace() => {}
            // The server runs what `/*!` and `/*T!` hold, so only their marks are passed over.
            '/' if letters.next_if_eq(&'*').is_some() => {
                letters.next_if_eq(&'T');
                if letters.next_if_eq(&'!').is_none() {
                    while letters.next()? != '*' || letters.next_if_eq(&'/').is_none() {}
                }
            }
            '*' if letters.next_if_eq(&'/').is_some() => {}
            '#' => while letters.next()? != '\n' {},
            '-' if letters.next_if_eq(&'-').is_some() => while letters.next()? != '\n' {},
            quote @ ('`' | '\'' | '"') => loop {
                match letters.next()? {
                    '\\' if quote != '`' => _ = letters.next(),
                    letter if letter != quote || letters.next_if_eq(&quote).is_some() => {
                        text.push(letter);
                    }
                    _ => {
                        return Some(if quote == '`' { Token::Name(text) } else { Token::Literal });
                    }
                }
            },
            first => {
                text.push(first);
                text.extend(std::iter::from_fn(|| {
                    letters.next_if(|next| is_word(&first) && is_word(next))
                }));
                return Some(Token::Word(text));
            }
        }
    }
}
