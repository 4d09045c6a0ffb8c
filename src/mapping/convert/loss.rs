//! What a conversion gives when a value does not fit.

use std::borrow::Cow;

use crate::model::{Reason, Value};

/// Why a value does not fit. It never quotes the value, since messages reach logs.
#[derive(Debug)]
pub(super) struct Loss {
    pub reason: Reason,
    pub cause: Cow<'static, str>,
}

pub(super) type Outcome<T> = Result<T, Loss>;

impl Loss {
    pub fn new(cause: impl Into<Cow<'static, str>>) -> Self {
        Self { reason: Reason::Unconvertible, cause: cause.into() }
    }

    pub fn wrong_kind(value: Value<'_>) -> Self {
        let kind = match value {
            Value::Null => "NULL",
            Value::Bool(_) => "a boolean",
            Value::Int(_) | Value::Float32(_) | Value::Float(_) | Value::Decimal(_) => "a number",
            Value::Text(_) => "text",
            Value::Bytes(_) => "bytes",
            Value::Date(_) => "a date",
            Value::Timestamp(_) => "a timestamp",
            Value::Json(_) => "JSON",
            Value::Array(_) => "an array",
        };
        Self::new(format!("the value is {kind}, which this type does not hold"))
    }
}
