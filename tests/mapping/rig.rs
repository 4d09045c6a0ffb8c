//! Maps and converts changes in this process.

use std::sync::Arc;

use spanferry::internal::mapping::convert::Converter;
use spanferry::internal::mapping::{Mapper, Mapping, MappingError};
use spanferry::internal::model::*;

use crate::support::{Project, block_on, sample, show};

pub struct Rig {
    mapper: Mapper,
    converter: Converter,
    schema: Arc<Schema>,
}

pub fn load(settings: &str, files: &[(&str, &str)]) -> Result<Mapping, MappingError> {
    let project = Project::new();
    files.iter().for_each(|(name, text)| _ = project.write(name, text));
    block_on(Mapping::load(&toml::from_str(settings).unwrap(), project.folder()))
}

/// Its first `key_len` columns are the key; all are nullable.
pub fn table(name: &str, key_len: usize, columns: &[(&str, Type)]) -> Table {
    let column = |(name, kind): &(&str, Type)| Column::plain(name, kind.clone());
    Table {
        name: name.into(),
        columns: columns.iter().map(column).collect(),
        key: (0..key_len).map(|column| KeyPart { column, descending: false }).collect(),
        ..Table::default()
    }
}

/// A table of text columns, keyed by the first.
pub fn texts(name: &str, columns: &[&str]) -> Table {
    table(name, 1, &columns.iter().map(|&name| (name, Type::String(None))).collect::<Vec<_>>())
}

pub fn change(op: Op, values: &[Value<'_>]) -> Change {
    sample::change(op, 1, Row::of(values.iter().copied()))
}

pub fn update(before: &[Value<'_>], after: &[Value<'_>]) -> Change {
    Change { before: Some(Row::of(before.iter().copied())), ..change(Op::Update, after) }
}

impl Rig {
    pub fn new(settings: &str, tables: Vec<Table>) -> Self {
        Self::of(load(settings, &[]).unwrap(), Dialect::GoogleSql, tables)
    }

    pub fn of(mapping: Mapping, dialect: Dialect, tables: Vec<Table>) -> Self {
        let (mapper, schema) =
            (Mapper::new(Arc::new(mapping)), Arc::new(Schema::new(dialect, tables)));
        Self { mapper, converter: Converter::default(), schema }
    }

    pub fn set_tables(&mut self, tables: Vec<Table>) {
        self.schema = Arc::new(Schema::new(self.schema.dialect, tables));
    }

    pub fn outcome(&mut self, shape: &Shape, change: Change) -> Result<Writes, Refusal> {
        let batch = Batch {
            shape: Arc::new(shape.clone()),
            place: "file".into(),
            changes: vec![change.clone()].into(),
        };
        let (mapped, mut rejected) = self.mapper.map(batch);
        let (writes, refused) =
            mapped.map(|mapped| self.converter.convert(mapped, &self.schema)).unwrap_or_default();
        rejected.extend(refused);
        assert_eq!(writes.iter().len() + rejected.len(), 1, "a change has one outcome");
        assert!(rejected.iter().all(|one| format!("{:?}", one.change) == format!("{change:?}")));
        writes.ok_or_else(|| rejected.remove(0).refusal)
    }

    pub fn convert(&mut self, batch: Batch) -> Writes {
        self.converter.convert(self.mapper.map(batch).0.unwrap(), &self.schema).0.unwrap()
    }

    /// `table(columns) put values`, `… delete key`, or the reason's code.
    pub fn run(&mut self, shape: &Shape, change: Change) -> String {
        match self.outcome(shape, change) {
            Ok(writes) => {
                let lines = writes.iter().map(|write| {
                    let verb = if write.kind == WriteKind::Delete { "delete" } else { "put" };
                    format!("{verb} {}", show(&[write.row.to_row()])[0])
                });
                let Layout { table, columns } = &*writes.header.layout;
                format!("{table}({}) {}", columns.join(","), lines.collect::<Vec<_>>().join(", "))
            }
            Err(refusal) => refusal.reason.code().to_owned(),
        }
    }

    /// Inserts a row whose every value is its column's name in the source.
    pub fn route(&mut self, shape: &Shape) -> String {
        let values: Vec<_> = shape.columns.iter().map(|name| Value::Text(name)).collect();
        self.run(shape, change(Op::Insert, &values))
    }
}
