//! Reads an expression, by precedence climbing.

use super::{Datum, Expression, Function, Operation};
use crate::db::embedded::lexer::{Cursor, DdlError, Kind};
use crate::db::embedded::types;
use crate::model::Type;

/// These limits keep recursion over an expression from overflowing the call stack.
const MAX_NESTING: usize = 40;
const MAX_OPERATORS: usize = 250;

const OR: u8 = 1;
const AND: u8 = 2;
const NOT: u8 = 3;
const COMPARISON: u8 = 4;
const SUM: u8 = 5;
const PRODUCT: u8 = 6;
const SIGN: u8 = 7;

type Parsed = Result<Expression, DdlError>;

/// Reads `(expression)`, and gives its text too.
pub fn parse(cursor: &mut Cursor<'_>) -> Result<(Expression, String), DdlError> {
    cursor.expect("(")?;
    let start = cursor.place();
    let expression = Parser { cursor, nesting: 0, operators: 0 }.above(0)?;
    let text = cursor.text_since(start).to_owned();
    cursor.expect(")")?;
    Ok((expression, text))
}

struct Parser<'c, 'a> {
    cursor: &'c mut Cursor<'a>,
    nesting: usize,
    operators: usize,
}

fn call<const N: usize>(operation: Operation, arguments: [Expression; N]) -> Expression {
    Expression::Call(operation, arguments.into())
}

fn operator<const N: usize>(name: &str, arguments: [Expression; N]) -> Expression {
    call(Operation::Strict(Function::named(name).expect("operators are listed")), arguments)
}

fn negated_if(negated: bool, expression: Expression) -> Expression {
    if negated { operator("NOT", [expression]) } else { expression }
}

impl Parser<'_, '_> {
    /// An expression whose operators bind tighter than `floor`.
    fn above(&mut self, floor: u8) -> Parsed {
        self.nesting += 1;
        self.check_size()?;
        let mut left = self.operand()?;
        while let Some(level) = self.next_level().filter(|&level| level > floor) {
            self.operators += 1;
            left = self.operation(left, level)?;
            self.check_size()?;
        }
        self.nesting -= 1;
        Ok(left)
    }

    fn check_size(&self) -> Result<(), DdlError> {
        if self.nesting > MAX_NESTING || self.operators > MAX_OPERATORS {
            return Err(self.cursor.error(format!(
                "this expression nests deeper than {MAX_NESTING} or has over {MAX_OPERATORS} \
                 operators; split it"
            )));
        }
        Ok(())
    }

    fn next_level(&self) -> Option<u8> {
        match self.cursor.peek()?.text.to_ascii_uppercase().as_str() {
            "OR" => Some(OR),
            "AND" => Some(AND),
            "=" | "!=" | "<>" | "<" | "<=" | ">" | ">=" => Some(COMPARISON),
            "IS" | "NOT" | "IN" | "LIKE" | "BETWEEN" => Some(COMPARISON),
            "+" | "-" => Some(SUM),
            "*" | "/" | "||" => Some(PRODUCT),
            _ => None,
        }
    }

    fn operation(&mut self, left: Expression, level: u8) -> Parsed {
        let negated = self.cursor.eat("NOT") || self.cursor.sees("IS NOT");
        let name = self.cursor.take().map(|token| token.text.to_ascii_uppercase());
        let expression = match name.as_deref().unwrap_or_default() {
            "OR" => call(Operation::Or, [left, self.above(level)?]),
            "AND" => call(Operation::And, [left, self.above(level)?]),
            "IS" => {
                self.cursor.eat("NOT");
                match self.above(level)? {
                    Expression::Literal(Datum::Null) => call(Operation::IsNull, [left]),
                    truth => {
                        let no = Expression::Literal(Datum::Bool(false));
                        call(Operation::Coalesce, [operator("=", [left, truth]), no])
                    }
                }
            }
            "IN" => Expression::Call(Operation::In, [vec![left], self.arguments()?].concat()),
            "BETWEEN" => {
                // It copies its left side, so a chain of them would double at each step.
                self.once(&left)?;
                let low = operator(">=", [left.clone(), self.above(level)?]);
                self.cursor.expect("AND")?;
                call(Operation::And, [low, operator("<=", [left, self.above(level)?])])
            }
            name => match Function::named(name) {
                Some(function) => call(Operation::Strict(function), [left, self.above(level)?]),
                None => return Err(self.cursor.expected("IN, LIKE or BETWEEN after NOT")),
            },
        };
        Ok(negated_if(negated, expression))
    }

    /// Counts a copy of an expression against the limit.
    fn once(&mut self, copied: &Expression) -> Result<(), DdlError> {
        fn operators(expression: &Expression) -> usize {
            match expression {
                Expression::Call(_, arguments) => {
                    1 + arguments.iter().map(operators).sum::<usize>()
                }
                Expression::Cast { of, .. } => 1 + operators(of),
                _ => 0,
            }
        }
        self.operators += operators(copied);
        self.check_size()
    }

    fn arguments(&mut self) -> Result<Vec<Expression>, DdlError> {
        self.cursor.expect("(")?;
        self.until(")")
    }

    fn until(&mut self, end: &str) -> Result<Vec<Expression>, DdlError> {
        let mut items = Vec::new();
        while !self.cursor.eat(end) {
            if !items.is_empty() {
                self.cursor.expect(",")?;
            }
            items.push(self.above(0)?);
        }
        Ok(items)
    }

    fn operand(&mut self) -> Parsed {
        if self.cursor.eat("(") {
            let inner = self.above(0)?;
            return self.cursor.expect(")").map(|()| inner);
        } else if self.cursor.eat("NOT") {
            return Ok(negated_if(true, self.above(NOT)?));
        } else if self.cursor.eat("- 9223372036854775808") {
            return Ok(Expression::Literal(Datum::Int(i64::MIN)));
        } else if self.cursor.eat("-") {
            return Ok(operator("*", [Expression::Literal(Datum::Int(-1)), self.above(SIGN)?]));
        } else if self.cursor.eat("+") {
            return self.above(SIGN);
        } else if self.cursor.eat("CASE") {
            return self.case();
        } else if self.cursor.sees("ARRAY <") {
            types::parse_unsized(self.cursor)?;
        }
        if self.cursor.eat("[") || self.cursor.eat("ARRAY [") {
            return Ok(Expression::Call(Operation::Array, self.until("]")?));
        }
        let missing = self.cursor.expected("an expression");
        let token = self.cursor.take().ok_or_else(|| missing.clone())?;
        let literal = match token.kind {
            Kind::Text(text) => Datum::Text(text),
            Kind::Bytes(bytes) => Datum::Bytes(bytes),
            Kind::Number => number(token.text).ok_or(missing)?,
            Kind::Quoted(name) => return Ok(Expression::Column(name)),
            Kind::Word => return self.word(token.text),
            Kind::Symbol => return Err(missing),
        };
        Ok(Expression::Literal(literal))
    }

    fn word(&mut self, word: &str) -> Parsed {
        let name = word.to_ascii_uppercase();
        if let (Some(Kind::Text(text)), Some(kind)) =
            (self.cursor.peek().map(|token| token.kind.clone()), types::plain(&name))
        {
            self.cursor.take();
            let literal = Datum::Text(text).cast(&kind).map(Expression::Literal);
            return literal.map_err(|_| self.cursor.error(format!("this is no {name}; mend it")));
        }
        Ok(match name.as_str() {
            "NULL" => Expression::Literal(Datum::Null),
            "TRUE" | "FALSE" => Expression::Literal(Datum::Bool(name == "TRUE")),
            "CURRENT_TIMESTAMP" | "PENDING_COMMIT_TIMESTAMP" | "CURRENT_DATE" => {
                self.cursor.eat("( )");
                let to = if name == "CURRENT_DATE" { Type::Date } else { Type::Timestamp };
                Expression::Cast { of: Box::new(call(Operation::Now, [])), to, safe: false }
            }
            _ if self.cursor.sees("(") => self.function(&name)?,
            _ => Expression::Column(word.to_owned()),
        })
    }

    fn function(&mut self, name: &str) -> Parsed {
        let operation = match name {
            "CAST" | "SAFE_CAST" => {
                self.cursor.expect("(")?;
                let of = Box::new(self.above(0)?);
                self.cursor.expect("AS")?;
                let to = types::parse_unsized(self.cursor)?;
                self.cursor.expect(")")?;
                return Ok(Expression::Cast { of, to, safe: name == "SAFE_CAST" });
            }
            "GET_NEXT_SEQUENCE_VALUE" => {
                self.cursor.skip_parentheses()?;
                return Ok(call(Operation::NextInSequence, []));
            }
            "IF" => Operation::Case,
            "COALESCE" | "IFNULL" => Operation::Coalesce,
            "NULLIF" => Operation::NullIf,
            _ => Operation::Strict(Function::named(name).ok_or_else(|| {
                self.cursor.error(format!(
                    "the embedded target has no function {name}; leave this expression out of \
                     its schema file, or rehearse on the Spanner emulator"
                ))
            })?),
        };
        Ok(Expression::Call(operation, self.arguments()?))
    }

    fn case(&mut self) -> Parsed {
        let subject = if self.cursor.sees("WHEN") { None } else { Some(self.above(0)?) };
        let mut arms = Vec::new();
        while self.cursor.eat("WHEN") {
            let test = self.above(0)?;
            arms.push(match &subject {
                Some(subject) => {
                    self.once(subject).map(|()| operator("=", [subject.clone(), test]))?
                }
                None => test,
            });
            self.cursor.expect("THEN")?;
            arms.push(self.above(0)?);
        }
        if self.cursor.eat("ELSE") {
            arms.push(self.above(0)?);
        }
        self.cursor.expect("END")?;
        Ok(Expression::Call(Operation::Case, arms))
    }
}

fn number(text: &str) -> Option<Datum> {
    match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(hex) => i64::from_str_radix(hex, 16).ok().map(Datum::Int),
        None if text.contains(['.', 'e', 'E']) => text.parse().ok().map(Datum::Float),
        None => text.parse().ok().map(Datum::Int),
    }
}
