//! Writes the net change of some transactions, inside one transaction of the old database.
//!
//! Every row that changes is deleted before any is inserted, so unique values may move between rows
//! in any way. A row is deleted only if it is the one that becomes Spanner's row, whatever else the
//! server's collation finds equal; so an insert can fail, but never overwrites another row.

use std::collections::HashMap;
use std::sync::Arc;

use super::inverse::{Buffers, Inverse};
use crate::db::driver::{Attempt, Writing};
use crate::model::{Fault, Reason, Refusal, Row, distinct};

/// A row of Spanner, with the inverse for its shape.
pub type Image<'a> = (Arc<Inverse>, &'a Row);

/// What becomes of one row.
pub struct Edit<'a> {
    /// A row with its key. In a table without one, the row as it was, if there was one.
    pub old: Option<Image<'a>>,
    pub new: Option<Image<'a>>,
    /// It is another row than any that had its key, and takes none of that one's values.
    pub is_inserted: bool,
    /// Why it is left out.
    pub refusal: Option<Refusal>,
}

/// Carries out all edits that have no refusal, and gives one to each that cannot be.
pub async fn apply(writing: &mut dyn Writing, edits: &mut [Edit<'_>]) -> Result<(), Fault> {
    loop {
        writing.save().await?;
        let mut round = Round { writing, replaced: vec![None; edits.len()], edits };
        round.delete().await?;
        round.insert().await?;
        // A row whose new values were refused keeps its old ones, which may refuse yet another.
        let is_lost =
            |(edit, old): (&Edit<'_>, &Option<Row>)| edit.refusal.is_some() && old.is_some();
        if !round.edits.iter().zip(&round.replaced).any(is_lost) {
            return writing.keep().await;
        }
        writing.undo().await?;
    }
}

struct Round<'a, 'b> {
    writing: &'a mut dyn Writing,
    edits: &'a mut [Edit<'b>],
    /// For each edit, the stored row that was deleted for it.
    replaced: Vec<Option<Row>>,
}

/// Edits that share a statement: their numbers and Spanner's rows, and the values to send.
struct Group<'a> {
    inverse: Arc<Inverse>,
    replaces: bool,
    edits: Vec<(usize, &'a Row)>,
    values: Vec<Row>,
}

impl<'b> Round<'_, 'b> {
    /// In the order of their first edits. An edit whose values cannot be made is refused.
    fn groups(
        &mut self,
        image: impl Fn(&Edit<'b>) -> Option<Image<'b>>,
        values: impl Fn(&Inverse, &Row, Option<&Row>) -> Result<Row, Refusal>,
    ) -> Vec<Group<'b>> {
        let (mut groups, mut places) = (Vec::new(), HashMap::new());
        for (number, (edit, replaced)) in self.edits.iter_mut().zip(&self.replaced).enumerate() {
            let Some((inverse, row)) = image(edit).filter(|_| edit.refusal.is_none()) else {
                continue;
            };
            let replaced = replaced.as_ref().filter(|_| !edit.is_inserted);
            let values = match values(&inverse, row, replaced) {
                Ok(values) => values,
                Err(refusal) => {
                    edit.refusal = Some(refusal);
                    continue;
                }
            };
            let replaces = replaced.is_some();
            let at = *places.entry((Arc::as_ptr(&inverse).addr(), replaces)).or_insert_with(|| {
                groups.push(Group { inverse, replaces, edits: Vec::new(), values: Vec::new() });
                groups.len() - 1
            });
            groups[at].edits.push((number, row));
            groups[at].values.push(values);
        }
        groups
    }

    async fn delete(&mut self) -> Result<(), Fault> {
        // No stored row has a value that cannot be made.
        let sought = |inverse: &Inverse, row: &Row, _: Option<&Row>| {
            Ok(inverse.sought(row).unwrap_or_default())
        };
        for Group { inverse, edits, values, .. } in self.groups(|edit| edit.old.clone(), sought) {
            let values = distinct(values.into_iter().filter(|it| !it.view().is_empty()));
            let (mut found, buffers) = (HashMap::<_, Vec<_>>::new(), &mut Buffers::default());
            for stored in self.lock(&inverse, &values).await? {
                if let Some(identity) = inverse.stored_identity(&stored, buffers) {
                    found.entry(identity).or_default().push(stored);
                }
            }
            let mut rows = Vec::new();
            for (number, row) in edits {
                self.replaced[number] = found.get_mut(&inverse.identity(row)).and_then(Vec::pop);
                rows.extend(self.replaced[number].clone());
                if self.replaced[number].is_none() && inverse.route.is_keyless() {
                    let table = &inverse.route.table.name;
                    let message =
                        format!("the old database's `{table}` has no row with the old values");
                    self.edits[number].refusal = Some(Refusal::new(Reason::Refused, message));
                }
            }
            self.writing.delete(&inverse.route.table, &rows).await?;
        }
        Ok(())
    }

    /// A value that the server refuses even to compare is in no row.
    async fn lock(&mut self, inverse: &Inverse, values: &[Row]) -> Result<Vec<Row>, Fault> {
        let (mut parts, mut rows, by) = (vec![values], Vec::new(), inverse.by());
        while let Some(part) = parts.pop().filter(|part| !part.is_empty()) {
            self.writing.save().await?;
            let found = self.writing.lock(&inverse.route.table, &by, part).await?;
            if self.settle(found).await?.map(|found| rows.extend(found)).is_err() && part.len() > 1
            {
                parts.extend(<[_; 2]>::from(part.split_at(part.len() / 2)));
            }
        }
        Ok(rows)
    }

    /// A refused statement is halved until the refused rows stand alone.
    async fn insert(&mut self) -> Result<(), Fault> {
        for group in self.groups(|edit| edit.new.clone(), Inverse::restore) {
            let mut parts = Vec::from_iter(Some(0..group.edits.len()));
            while let Some(part) = parts.pop() {
                let (edits, values) = (&group.edits[part.clone()], &group.values[part.clone()]);
                self.writing.save().await?;
                let inserted = self.insert_exactly(&group, edits, values).await?;
                match (self.settle(inserted).await?, edits) {
                    (Ok(()), _) => {}
                    (Err(refusal), [(number, _)]) => self.edits[*number].refusal = Some(refusal),
                    _ => {
                        let middle = part.start.midpoint(part.end);
                        parts.extend([middle..part.end, part.start..middle]);
                    }
                }
            }
        }
        Ok(())
    }

    async fn insert_exactly(
        &mut self,
        Group { inverse, replaces, .. }: &Group<'_>,
        edits: &[(usize, &Row)],
        values: &[Row],
    ) -> Attempt<()> {
        let table = &inverse.route.table;
        let stored = match self.writing.insert(table, &inverse.columns(*replaces), values).await? {
            Ok(Some(stored)) => Ok(stored),
            Ok(None) => {
                let keys = edits.iter().filter_map(|(_, row)| inverse.sought(row).ok());
                self.writing.lock(table, &inverse.by(), &Vec::from_iter(keys)).await?
            }
            Err(refusal) => Err(refusal),
        };
        Ok(stored.and_then(|stored| {
            let (mut counts, buffers) = (HashMap::<_, usize>::new(), &mut Buffers::default());
            for contents in stored.iter().filter_map(|row| inverse.stored_contents(row, buffers)) {
                *counts.entry(contents).or_default() += 1;
            }
            edits.iter().try_for_each(|(_, row)| match counts.get_mut(&inverse.contents(row)) {
                Some(count @ 1..) => {
                    *count -= 1;
                    Ok(())
                }
                _ => Err(inverse.explain(row, &stored)),
            })
        }))
    }

    /// Ends the savepoint before an attempt.
    async fn settle<T>(&mut self, attempt: Result<T, Refusal>) -> Attempt<T> {
        match attempt {
            Ok(_) => self.writing.keep().await?,
            Err(_) => self.writing.undo().await?,
        }
        Ok(attempt)
    }
}
