//! Finds where a page ends.
//!
//! Asking the server walks the page's rows a second time. Where whole numbers follow each other
//! closely, the next few ends are worked out instead.

use crate::db::driver::{Driver, KeyRange, Table};
use crate::model::{Fault, KeyPart, Row, Value};

/// How many ends are worked out before the server is asked again, in case the keys have thinned.
const GUESSES: u32 = 15;

#[derive(Default)]
pub struct PageBounds {
    guesses: u32,
    /// The table's last key, which no guess passes.
    last: Option<i64>,
}

impl PageBounds {
    /// The key that ends a page of about `rows`, and never more; `None` if the range has no more.
    pub async fn end(
        &mut self,
        driver: &dyn Driver,
        table: &Table,
        range: &KeyRange,
        rows: usize,
    ) -> Result<Option<Row>, Fault> {
        // A year is a number too, but MySQL reads a small one as short for another.
        let is_integer = |part: &KeyPart| table.columns[part.column].declared.contains("int");
        let is_open = range.through.is_none() && table.key.iter().all(is_integer);
        let after = number(&range.after).filter(|_| is_open);
        let is_descending = table.key.first().is_some_and(|part| part.descending);
        let step = if is_descending { -(rows as i128) } else { rows as i128 };
        if let Some((after, last)) = after.zip(self.last).filter(|_| self.guesses > 0)
            && (i128::from(last) - i128::from(after)) / step >= 1
        {
            self.guesses -= 1;
            return Ok(Some(Row::of([Value::Int((i128::from(after) + step) as i64)])));
        }
        let end = driver.nth_key(table, range, rows).await?;
        let span = after.zip(number(&end)).map(|(after, end)| after.abs_diff(end));
        let is_dense = span.is_some_and(|span| span <= rows as u64 + rows as u64 / 2);
        if is_dense && self.last.is_none() {
            let mut reversed = table.clone();
            reversed.key.iter_mut().for_each(|part| part.descending = !part.descending);
            self.last = number(&driver.nth_key(&reversed, &KeyRange::default(), 1).await?);
        }
        self.guesses = if is_dense { GUESSES } else { 0 };
        Ok(end)
    }
}

/// A key that is one whole number.
fn number(key: &Option<Row>) -> Option<i64> {
    let mut values = key.as_ref()?.iter();
    match (values.next()?, values.next()) {
        (Value::Int(number), None) => Some(number),
        _ => None,
    }
}
