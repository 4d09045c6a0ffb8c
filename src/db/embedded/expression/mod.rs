//! The expressions of defaults, generated columns and `CHECK` constraints.

mod datum;
mod functions;
mod parse;

use std::cell::Cell;
use std::cmp::Ordering;

pub use self::datum::Datum;
use self::functions::Function;
pub use self::parse::parse;
use crate::model::{Table, Timestamp, Type, Value};

/// Why an expression has no value for a row.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Undefined(String);

#[derive(Clone, Debug, PartialEq)]
pub enum Expression {
    Literal(Datum),
    Column(String),
    Cast { of: Box<Expression>, to: Type, safe: bool },
    Call(Operation, Vec<Expression>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// `NULL` if any argument is.
    Strict(Function),
    And,
    Or,
    IsNull,
    /// Whether the first argument is among the others.
    In,
    /// Pairs of condition and result, then the result otherwise.
    Case,
    Coalesce,
    NullIf,
    Array,
    Now,
    NextInSequence,
}

/// What an expression is evaluated on.
pub struct Scope<'a> {
    pub table: &'a Table,
    pub row: &'a [Value<'a>],
    pub now: Timestamp,
    /// How many values all sequences have given.
    pub sequence: &'a Cell<i64>,
}

impl Expression {
    /// The columns that it reads.
    pub fn columns(&self) -> Vec<&str> {
        match self {
            Self::Literal(_) => Vec::new(),
            Self::Column(name) => vec![name],
            Self::Cast { of, .. } => of.columns(),
            Self::Call(_, arguments) => arguments.iter().flat_map(Self::columns).collect(),
        }
    }

    pub fn evaluate(&self, scope: &Scope<'_>) -> Result<Datum, Undefined> {
        match self {
            Self::Literal(datum) => Ok(datum.clone()),
            Self::Column(name) => {
                Ok(scope.table.position(name).map_or(Datum::Null, |at| scope.row[at].into()))
            }
            Self::Cast { of, to, safe } => match of.evaluate(scope)?.cast(to) {
                Err(_) if *safe => Ok(Datum::Null),
                cast => cast,
            },
            Self::Call(operation, arguments) => operation.apply(arguments, scope),
        }
    }
}

impl Operation {
    fn apply(self, arguments: &[Expression], scope: &Scope<'_>) -> Result<Datum, Undefined> {
        let mut values = arguments.iter().map(|argument| argument.evaluate(scope));
        let mut next = || values.next().unwrap_or(Ok(Datum::Null));
        Ok(match self {
            Self::Strict(function) => function.call(&values.collect::<Result<Vec<_>, _>>()?)?,
            Self::And => decided_by(false, &mut values)?,
            Self::Or => decided_by(true, &mut values)?,
            Self::IsNull => Datum::Bool(next()? == Datum::Null),
            Self::In => {
                let sought = next()?;
                decided_by(true, &mut values.map(|other| equals(&sought, &other?)))?
            }
            Self::Case => return choose(arguments, scope),
            Self::Coalesce => {
                values.find(|value| !matches!(value, Ok(Datum::Null))).unwrap_or(Ok(Datum::Null))?
            }
            Self::NullIf => match next()? {
                first if equals(&first, &next()?)? == Datum::Bool(true) => Datum::Null,
                first => first,
            },
            Self::Array => Datum::Array(values.collect::<Result<_, _>>()?),
            Self::Now => Datum::Timestamp(scope.now),
            Self::NextInSequence => {
                scope.sequence.set(scope.sequence.get() + 1);
                Datum::Int((scope.sequence.get().cast_unsigned().reverse_bits() >> 1).cast_signed())
            }
        })
    }
}

fn choose(arms: &[Expression], scope: &Scope<'_>) -> Result<Datum, Undefined> {
    for arm in arms.chunks(2) {
        match arm {
            [condition, _] if condition.evaluate(scope)? != Datum::Bool(true) => {}
            [.., result] => return result.evaluate(scope),
            [] => {}
        }
    }
    Ok(Datum::Null)
}

fn equals(left: &Datum, right: &Datum) -> Result<Datum, Undefined> {
    if *left == Datum::Null || *right == Datum::Null {
        return Ok(Datum::Null);
    }
    Ok(Datum::Bool(left.compare(right)? == Some(Ordering::Equal)))
}

/// `OR` is decided by true and `AND` by false; short of that, a `NULL` makes either unknown.
fn decided_by(
    decisive: bool,
    values: &mut dyn Iterator<Item = Result<Datum, Undefined>>,
) -> Result<Datum, Undefined> {
    let mut result = Datum::Bool(!decisive);
    for value in values {
        match value? {
            Datum::Bool(value) if value == decisive => return Ok(Datum::Bool(decisive)),
            Datum::Null => result = Datum::Null,
            _ => {}
        }
    }
    Ok(result)
}
