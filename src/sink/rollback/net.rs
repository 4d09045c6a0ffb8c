//! Reduces changes to one edit for each row.

use std::collections::HashMap;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::apply::{Edit, Image};
use super::inverse::Inverse;
use super::position::Place;
use super::routes::Routes;
use crate::mapping::spell_row;
use crate::model::{Change, Op, Refusal, Row, Shape};

/// A change of Spanner.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub shape: &'a Arc<Shape>,
    pub change: &'a Change,
}

/// The changes behind one edit, oldest first.
pub struct Chain<'a> {
    pub steps: Vec<Step<'a>>,
    /// The last change tells all, as the table has a key. Otherwise each one matters.
    pub is_keyed: bool,
}

impl Step<'_> {
    pub fn place(self) -> Place {
        self.change.version.place().unwrap_or_default()
    }

    pub fn digest(self) -> u128 {
        digest(self.shape, &self.change.row)
    }
}

/// Stands for a row's table and key. It is stored, so it does not depend on how rows are packed.
pub fn digest(shape: &Shape, row: &Row) -> u128 {
    let (mut hash, key) = (Xxh3::new(), shape.positions(&shape.primary_key).unwrap_or_default());
    hash.update(shape.table.as_bytes());
    for value in key.into_iter().map(|at| spell_row(&row.view().pick(&[at]))) {
        hash.update(&(value.len() as u64).to_le_bytes());
        hash.update(value.as_bytes());
    }
    hash.digest128()
}

/// An edit for each chain. `steps` are in order.
pub fn reduce<'a>(
    steps: &[Step<'a>],
    routes: &Routes,
    shard: usize,
) -> (Vec<Chain<'a>>, Vec<Edit<'a>>) {
    let (mut chains, mut edits) = (Vec::<Chain<'_>>::new(), Vec::<Edit<'_>>::new());
    let (mut inverses, mut rows) = (HashMap::new(), foldhash::HashMap::<_, usize>::default());
    let mut by_address = foldhash::HashMap::default();
    for &step in steps {
        let Step { shape, change } = step;
        // Each query of the stream has shapes of its own.
        let (inverse, key) = &*by_address.entry(Arc::as_ptr(shape).addr()).or_insert_with(|| {
            let new = || -> Result<_, Refusal> {
                Inverse::new(routes.of(shape, shard)?, shape, routes.schema.dialect).map(Arc::new)
            };
            let key = shape.positions(&shape.primary_key).unwrap_or_default();
            (inverses.entry(shape).or_insert_with(new).clone(), key)
        });
        let is_keyed = inverse.as_ref().is_ok_and(|it| !it.route.is_keyless());
        let image = |row: &'a Row| Some((inverse.as_ref().ok()?.clone(), row));
        let old = match change.op {
            Op::Insert if !is_keyed => None,
            Op::Update if !is_keyed => Some(change.before.as_ref().unwrap_or(&change.row)),
            _ => Some(&change.row),
        };
        let new = (change.op != Op::Delete).then_some(&change.row);
        let refusal = match inverse {
            Ok(_) if is_keyed => None,
            Ok(inverse) => inverse.of_other_shard(&change.row),
            Err(refusal) => Some(refusal.clone()),
        };
        let is_inserted = change.op == Op::Insert;
        let edit =
            Edit { old: old.and_then(image), new: new.and_then(image), is_inserted, refusal };
        let at = rows.entry((&shape.table, change.row.view().pick(key))).or_insert(chains.len());
        match chains.get_mut(*at) {
            Some(chain) if is_keyed && chain.is_keyed => {
                chain.steps.push(step);
                edits[*at] = Edit { is_inserted: is_inserted || edits[*at].is_inserted, ..edit };
            }
            Some(chain) if !is_keyed && is_same(&edits[*at].new, &edit.old) => {
                chain.steps.push(step);
                edits[*at].new = edit.new;
            }
            _ => {
                *at = chains.len();
                chains.push(Chain { steps: vec![step], is_keyed });
                edits.push(edit);
            }
        }
    }
    (chains, edits)
}

fn is_same(one: &Option<Image<'_>>, other: &Option<Image<'_>>) -> bool {
    let identity = |it: &Option<Image<'_>>| it.as_ref().map(|(inverse, row)| inverse.identity(row));
    one.is_some() && identity(one) == identity(other)
}
