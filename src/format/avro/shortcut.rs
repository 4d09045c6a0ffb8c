//! Reads the commonest types of column without a look at the schema.

use super::schema::{Integer, Node, NodeId, Schema, Text};
use super::{Input, spelling};
use crate::model::{Cell, RowBuilder, Timestamp, Value};

/// A field, with its type resolved if it is a simple one or a union of two.
pub struct Shortcut {
    pub(super) node: NodeId,
    is_union: bool,
    branches: [Kind; 2],
}

#[derive(Clone, Copy)]
enum Kind {
    Null,
    Long,
    Double,
    Text,
    Micros,
    Other,
}

impl Shortcut {
    pub fn new(schema: &Schema, node: NodeId) -> Self {
        let kind = |id: Option<&NodeId>| match id.map(|&id| &schema.nodes[id]) {
            Some(Node::Null) => Kind::Null,
            Some(Node::Integer(Integer::Plain)) => Kind::Long,
            Some(Node::Integer(Integer::TimestampMicros)) => Kind::Micros,
            Some(Node::Double) => Kind::Double,
            Some(Node::String(Text::Plain)) => Kind::Text,
            _ => Kind::Other,
        };
        match &schema.nodes[node] {
            Node::Union(ids) => {
                Self { node, is_union: true, branches: [0, 1].map(|at| kind(ids.get(at))) }
            }
            _ => Self { node, is_union: false, branches: [kind(Some(&node)); 2] },
        }
    }

    /// On `None` nothing was read or appended, and the caller falls back to
    /// [`Reader`](super::Reader), which reports any error.
    #[inline(always)]
    pub(super) fn push(&self, from: &mut Input<'_>, row: &mut RowBuilder) -> Option<()> {
        let (kind, mut input) = match from.0 {
            _ if !self.is_union => (self.branches[0], *from),
            [0, rest @ ..] => (self.branches[0], Input(rest)),
            [2, rest @ ..] => (self.branches[1], Input(rest)),
            _ => return None,
        };
        match kind {
            Kind::Null => row.push(Value::Null),
            Kind::Long => row.push(Value::Int(input.long().ok()?)),
            Kind::Double => row.push(Value::Float(f64::from_le_bytes(input.fixed().ok()?))),
            Kind::Text => row.push_cell(Cell::Text(input.utf8().ok()?)),
            Kind::Micros => {
                let micros =
                    input.long().ok().filter(|&micros| spelling::infinity(micros).is_none())?;
                row.push(Value::Timestamp(Timestamp::from_micros(micros)));
            }
            Kind::Other => return None,
        }
        *from = input;
        Some(())
    }
}
