//! Reads and queries, encoded apart from the session and transaction that they run in.

use std::cmp::Ordering;
use std::collections::HashMap;

use prost::Message;

use super::proto::{self, ExecuteSqlRequest, ReadRequest, TypeAnnotationCode, TypeCode};
use super::wire::{self, key_set, nested};
use crate::db::target::Lookup;
use crate::model::{Column, Dialect, Index, KeyPart, Row, RowView, Table, Timestamp, Type, Value};

/// Keeps a request well under Spanner's 10 MiB, whatever its values grow to as text.
const PACKED_BYTES_A_READ: usize = 1 << 20;
/// Spanner allows a query 1,000 operators.
const OPERATORS_A_QUERY: usize = 600;

/// A request without its session, transaction and options.
pub struct Request {
    pub is_query: bool,
    /// It reads a row that many commits read and none writes, so their locks must be shared.
    pub is_shared: bool,
    pub body: Vec<u8>,
    /// Empty to take whatever columns come.
    pub types: Vec<Type>,
}

impl Request {
    pub fn query(sql: &str, types: &[Type]) -> Self {
        let request = ExecuteSqlRequest { sql: sql.to_owned(), ..Default::default() };
        Self {
            is_query: true,
            is_shared: false,
            body: request.encode_to_vec(),
            types: types.to_vec(),
        }
    }

    /// The query of one partition of a change stream, without an end.
    pub fn change_records(
        dialect: Dialect,
        stream: &str,
        token: Option<&str>,
        from: Timestamp,
        heartbeat_millis: i64,
    ) -> Self {
        let mut parameters = Parameters { dialect, ..Parameters::default() };
        let [from, to, token, heartbeat] = [
            (Type::Timestamp, Value::Timestamp(from)),
            (Type::Timestamp, Value::Null),
            (Type::String(None), token.map_or(Value::Null, Value::Text)),
            (Type::Int64, Value::Int(heartbeat_millis)),
        ]
        .map(|(kind, value)| parameters.add(&kind, value));
        let sql = match dialect {
            Dialect::GoogleSql => format!(
                "SELECT ChangeRecord FROM READ_{stream}(start_timestamp => {from}, end_timestamp => \
                 {to}, partition_token => {token}, heartbeat_milliseconds => {heartbeat})"
            ),
            Dialect::PostgreSql => format!(
                "SELECT * FROM \"spanner\".\"read_json_{stream}\"({from}, {to}, {token}, \
                 {heartbeat}, NULL)"
            ),
        };
        parameters.query(sql, Vec::new())
    }

    /// The names of the columns of a table's key, in order. The default schema's name is empty.
    pub fn key_columns(dialect: Dialect, schema: &str, table: &str) -> Self {
        let mut parameters = Parameters { dialect, ..Parameters::default() };
        let is_public = schema.is_empty() && dialect == Dialect::PostgreSql;
        let [schema, table] = [if is_public { "public" } else { schema }, table]
            .map(|name| parameters.add(&Type::String(None), Value::Text(name)));
        let sql = format!(
            "SELECT column_name FROM information_schema.index_columns WHERE table_schema = {schema} \
             AND table_name = {table} AND index_name = 'PRIMARY_KEY' ORDER BY ordinal_position"
        );
        parameters.query(sql, Vec::new())
    }

    /// A read of the keys that `keys` encodes.
    pub fn read(
        table: &Table,
        columns: &[usize],
        limit: Option<usize>,
        keys: &dyn Fn(&mut Vec<u8>),
    ) -> Self {
        const KEY_SET: u8 = 6;
        let columns = columns.iter().map(|&position| &table.columns[position]);
        let request = ReadRequest {
            table: table.name.clone(),
            columns: columns.clone().map(|column| column.name.clone()).collect(),
            limit: limit.map_or(0, |limit| i64::try_from(limit).unwrap_or(i64::MAX)),
            ..Default::default()
        };
        let mut body = request.encode_to_vec();
        nested(&mut body, KEY_SET, keys);
        let is_shared =
            ["spanferry_jobs", "spanferry_floors"].iter().any(|it| table.name.ends_with(it));
        Self {
            is_query: false,
            is_shared,
            body,
            types: columns.map(|it| it.kind.clone()).collect(),
        }
    }
}

/// A read of the one range that holds all of a lookup's keys, with as many rows at most as it has
/// keys, which are sorted. `None` unless their order in Spanner is known.
pub fn range_around(lookup: Lookup<'_>) -> Option<Request> {
    let Lookup { table, values, columns, .. } = lookup;
    debug_assert!(values.is_sorted());
    let is_known = |part: &KeyPart| {
        let kind = &table.columns[part.column].kind;
        !part.descending
            && matches!(
                kind,
                Type::Int64 | Type::String(_) | Type::Bytes(_) | Type::Date | Type::Timestamp
            )
    };
    if !table.key.iter().all(is_known) {
        return None;
    }
    // Numbers and times pack in their own order.
    let is_text = |part: &KeyPart| {
        matches!(table.columns[part.column].kind, Type::String(_) | Type::Bytes(_))
    };
    let has_text = table.key.iter().any(is_text);
    let order = |one: &&RowView<'_>, other: &&RowView<'_>| {
        let of_values = |pair| match pair {
            (Value::Int(one), Value::Int(other)) => one.cmp(&other),
            (Value::Text(one), Value::Text(other)) => one.cmp(other),
            (Value::Bytes(one), Value::Bytes(other)) => one.cmp(other),
            (Value::Date(one), Value::Date(other)) => one.cmp(&other),
            (Value::Timestamp(one), Value::Timestamp(other)) => one.cmp(&other),
            (one, other) => other.is_null().cmp(&one.is_null()),
        };
        let mut orders = one.iter().zip(other.iter()).map(of_values);
        orders.find(|it| it.is_ne()).unwrap_or(Ordering::Equal)
    };
    let (first, last) = match has_text {
        true => (*values.iter().min_by(order)?, *values.iter().max_by(order)?),
        false => (*values.first()?, *values.last()?),
    };
    Some(Request::read(table, columns, Some(values.len()), &|out| key_set::range(out, first, last)))
}

/// The part of a lookup that one request serves.
#[derive(Clone, Copy)]
pub struct Piece<'a>(Lookup<'a>);

impl<'a> Piece<'a> {
    /// Takes as many values off the front of the lookup as one request holds.
    pub fn take(lookup: &mut Lookup<'a>) -> Option<Self> {
        let most = match lookup.by.len() {
            columns @ 2.. if !is_by_key(lookup) => (OPERATORS_A_QUERY / (columns + 1)).max(1),
            _ => usize::MAX,
        };
        let mut bytes = 0;
        let fitting = lookup.values.iter().take(most).take_while(|value| {
            let fits = bytes < PACKED_BYTES_A_READ;
            bytes += value.packed().len();
            fits
        });
        let (values, rest) = lookup.values.split_at(fitting.count());
        lookup.values = rest;
        (!values.is_empty() && lookup.limit != Some(0))
            .then_some(Self(Lookup { values, ..*lookup }))
    }

    /// The request, if it is a read by key.
    pub fn by_key(self) -> Option<Request> {
        let Lookup { table, by, values, columns, limit } = self.0;
        let counts_up =
            |part: &KeyPart| !part.descending && table.columns[part.column].kind == Type::Int64;
        let write = |out: &mut Vec<u8>| match table.key.last() {
            _ if by.len() < table.key.len() => key_set::prefixes(out, values),
            Some(last) if counts_up(last) => key_set::keys_and_runs(out, values, by.len()),
            _ => key_set::keys(out, values),
        };
        is_by_key(&self.0).then(|| Request::read(table, columns, limit, &write))
    }

    /// The indexes that hold every row that a query asks for, and that the columns `by` lead into,
    /// the best last. Without one, a query in a read-write transaction may scan the table, and lock all of it.
    pub fn indexes(self, is_emulator: bool) -> Vec<&'a Index> {
        if is_by_key(&self.0) {
            return Vec::new();
        }
        let Lookup { table, by, values, .. } = self.0;
        let is_whole = |index: &Index| {
            let is_given = |at: &usize| by.contains(at) || !table.columns[*at].nullable;
            !index.null_filtered
                || index.columns.iter().all(is_given)
                    && !values.iter().flat_map(|it| it.iter()).any(|it| it.is_null())
        };
        let reach = |index: &&Index| index.columns.iter().take_while(|it| by.contains(it)).count();
        // The emulator takes no hint for these.
        let is_plain = |index: &Index| !index.is_managed && !index.null_filtered;
        let usable =
            table.indexes.iter().filter(|it| is_whole(it) && (!is_emulator || is_plain(it)));
        let mut usable = Vec::from_iter(usable.filter(|index| reach(index) > 0));
        usable.sort_by_key(reach);
        usable
    }

    /// The request, if it is not by key.
    pub fn query(self, dialect: Dialect, index: Option<&Index>) -> Request {
        let Lookup { table, by, values, columns, limit } = self.0;
        let mut parameters = Parameters { dialect, ..Parameters::default() };
        let alternatives = match by {
            [column] => parameters.among(&table.columns[*column], values),
            _ => values.iter().map(|value| parameters.equal(table, by, *value)).collect(),
        };
        let selected = columns.iter().map(|&position| &table.columns[position]);
        let names: Vec<String> =
            selected.clone().map(|column| qualified(dialect, column)).collect();
        let (names, from) = (names.join(", "), dialect.quote_table(&table.name));
        let hint = index.map_or(String::new(), |index| match dialect {
            Dialect::GoogleSql => format!("@{{FORCE_INDEX={}}}", dialect.quote(&index.name)),
            Dialect::PostgreSql => format!(" /*@ FORCE_INDEX={} */", dialect.quote(&index.name)),
        });
        let mut sql =
            format!("SELECT {names} FROM {from}{hint} AS t WHERE ({})", alternatives.join(" OR "));
        // Spanner uses such an index only if the query says in these words that it may.
        for &at in index.filter(|it| it.null_filtered).iter().flat_map(|it| &it.columns) {
            sql += &format!(" AND {} IS NOT NULL", qualified(dialect, &table.columns[at]));
        }
        if let Some(limit) = limit {
            sql += &format!(" LIMIT {}", limit.min(i64::MAX as usize));
        }
        parameters.query(sql, selected.map(|column| column.kind.clone()).collect())
    }
}

/// In GoogleSQL a table's name hides a column of that name, unless the column is qualified.
fn qualified(dialect: Dialect, column: &Column) -> String {
    format!("t.{}", dialect.quote(&column.name))
}

fn is_by_key(lookup: &Lookup<'_>) -> bool {
    let key = lookup.table.key.iter().map(|part| &part.column);
    key.take(lookup.by.len()).eq(lookup.by)
}

/// The values of a query, which never enter its text.
#[derive(Default)]
struct Parameters {
    dialect: Dialect,
    types: HashMap<String, proto::Type>,
    /// `ExecuteSqlRequest.params`, which is a map inside a `Struct`.
    encoded: Vec<u8>,
}

impl Parameters {
    fn query(self, sql: String, types: Vec<Type>) -> Request {
        let request = ExecuteSqlRequest { sql, param_types: self.types, ..Default::default() };
        let body = [request.encode_to_vec(), self.encoded].concat();
        Request { is_query: true, is_shared: false, body, types }
    }

    /// Gives what stands for the value in the query.
    fn add(&mut self, kind: &Type, value: Value<'_>) -> String {
        const PARAMS: u8 = 4;
        let number = self.types.len() + 1;
        let name = format!("p{number}");
        nested(&mut self.encoded, PARAMS, |out| {
            nested(out, 1, |out| {
                nested(out, 1, |out| out.extend_from_slice(name.as_bytes()));
                nested(out, 2, |out| wire::value(out, value));
            });
        });
        self.types.insert(name, parameter_type(kind));
        match self.dialect {
            Dialect::GoogleSql => format!("@p{number}"),
            Dialect::PostgreSql => format!("${number}"),
        }
    }

    /// Conditions of which one holds if the column has one of these single values.
    fn among(&mut self, column: &Column, values: &[RowView<'_>]) -> Vec<String> {
        let (name, cells) =
            (qualified(self.dialect, column), values.iter().map(|value| value.get(0)));
        let elements = Row::of(cells.clone().filter(|cell| !cell.is_null()));
        let array =
            self.add(&Type::Array(Box::new(column.kind.clone())), Value::Array(elements.view()));
        let listed = match self.dialect {
            Dialect::GoogleSql => format!("{name} IN UNNEST({array})"),
            Dialect::PostgreSql => format!("{name} = ANY({array})"),
        };
        let null = cells.clone().any(|cell| cell.is_null()).then(|| format!("{name} IS NULL"));
        [listed].into_iter().chain(null).collect()
    }

    /// The condition that these columns have this value.
    fn equal(&mut self, table: &Table, by: &[usize], value: RowView<'_>) -> String {
        let part = |(&position, cell): (&usize, Value<'_>)| {
            let column = &table.columns[position];
            match (qualified(self.dialect, column), cell) {
                (name, Value::Null) => format!("{name} IS NULL"),
                (name, cell) => format!("{name} = {}", self.add(&column.kind, cell)),
            }
        };
        format!("({})", by.iter().zip(value.iter()).map(part).collect::<Vec<_>>().join(" AND "))
    }
}

fn parameter_type(kind: &Type) -> proto::Type {
    let mut parameter = proto::Type::default();
    let code = match kind {
        Type::Bool => TypeCode::Bool,
        Type::Int64 => TypeCode::Int64,
        Type::Float32 => TypeCode::Float32,
        Type::Float64 => TypeCode::Float64,
        Type::Numeric => TypeCode::Numeric,
        Type::PgNumeric => {
            parameter.set_type_annotation(TypeAnnotationCode::PgNumeric);
            TypeCode::Numeric
        }
        Type::String(_) | Type::Other(_) => TypeCode::String,
        Type::Bytes(_) => TypeCode::Bytes,
        Type::Date => TypeCode::Date,
        Type::Timestamp => TypeCode::Timestamp,
        Type::Json => TypeCode::Json,
        Type::Uuid => TypeCode::Uuid,
        Type::Array(of) => {
            parameter.array_element_type = Some(Box::new(parameter_type(of)));
            TypeCode::Array
        }
    };
    parameter.set_code(code);
    parameter
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_without_nulls_serves_only_a_query_that_wants_none() {
        let columns = ["id", "a", "b"].map(|name| Column::plain(name, Type::Int64)).into();
        let index = |name: &str, columns: &[usize]| Index {
            name: name.into(),
            columns: columns.into(),
            descending: vec![false; columns.len()],
            storing: Vec::new(),
            unique: false,
            null_filtered: true,
            is_managed: false,
        };
        let indexes = vec![index("by_a", &[1]), index("by_both", &[1, 2])];
        let table = Table { name: "t".into(), columns, indexes, ..Table::default() };
        let sql = |by: &[usize], value: Value<'_>| {
            let row = Row::of([value]);
            let values = &[row.view()];
            let piece = Piece(Lookup { table: &table, by, values, columns: &[0], limit: None });
            let request = piece.query(Dialect::PostgreSql, piece.indexes(false).pop());
            ExecuteSqlRequest::decode(&request.body[..]).unwrap().sql
        };
        assert_eq!(
            sql(&[1], Value::Int(7)),
            r#"SELECT t."id" FROM "t" /*@ FORCE_INDEX="by_a" */ AS t WHERE (t."a" = ANY($1)) AND t."a" IS NOT NULL"#
        );
        assert!(!sql(&[1], Value::Null).contains("FORCE_INDEX"));
        assert!(!sql(&[2], Value::Int(7)).contains("FORCE_INDEX"));
    }
}
