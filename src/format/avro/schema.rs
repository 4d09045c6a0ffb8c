//! A schema as a table of nodes, with names and logical types resolved.

use std::collections::HashMap;

use serde_json::Value as Json;

/// PostgreSQL's largest scale.
const LARGEST_SCALE: u64 = 16_383;

pub type NodeId = usize;

#[derive(Debug)]
pub struct Schema {
    pub nodes: Vec<Node>,
    pub root: NodeId,
}

#[derive(Debug)]
pub struct Field {
    pub name: String,
    pub node: NodeId,
}

#[derive(Debug)]
// A tag of its own is quicker to match than one that hides in a `Vec`.
#[repr(u8)]
pub enum Node {
    Null,
    Boolean,
    /// `int` or `long`, which are encoded alike.
    Integer(Integer),
    Float,
    Double,
    /// `fixed` if it has a size.
    Binary(Option<usize>, Binary),
    String(Text),
    Enum(Vec<String>),
    Array(NodeId),
    Map(NodeId),
    Union(Vec<NodeId>),
    Record(Vec<Field>, Record),
}

#[derive(Clone, Copy, Debug)]
pub enum Integer {
    Plain,
    Date,
    TimestampMillis,
    TimestampMicros,
    TimestampNanos,
    TimeMillis,
    TimeMicros,
    /// MySQL's `TIME`.
    IntervalMicros,
}

#[derive(Clone, Copy, Debug)]
pub enum Binary {
    Plain,
    Decimal { scale: usize },
    BigDecimal,
    Uuid,
    Duration,
}

#[derive(Clone, Copy, Debug)]
pub enum Text {
    Plain,
    Number,
    Json,
}

/// What one of Datastream's records stands for.
#[derive(Debug)]
pub enum Record {
    /// A JSON object.
    Plain,
    /// The value of the field at this position.
    Wrapper(usize),
    /// A level of a PostgreSQL array, or one of its elements: the one field that is not null.
    ArrayLevel,
    /// One value made of numbers. Each field has its position among the [`Compound::parts`].
    Compound(Compound, Vec<usize>),
}

#[derive(Clone, Copy, Debug)]
pub enum Compound {
    CalendarDate,
    DateTime,
    TimestampTz,
    TimeTz,
    Interval,
    IntervalNano,
}

impl Compound {
    pub const MOST_PARTS: usize = 7;

    fn parts(self) -> &'static [&'static str] {
        match self {
            Self::CalendarDate => &["year", "month", "day"],
            Self::DateTime => &["date", "time"],
            Self::TimestampTz => &["timestamp", "offset"],
            Self::TimeTz => &["time", "offset"],
            Self::Interval => &["months", "hours", "micros"],
            Self::IntervalNano => {
                &["years", "months", "days", "hours", "minutes", "seconds", "nanos"]
            }
        }
    }
}

impl Schema {
    /// The error is the cause, for people.
    pub fn parse(text: &str) -> Result<Self, String> {
        let json: Json = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let mut compiler = Compiler::default();
        let root = compiler.compile(&json, "")?;
        Ok(Self { nodes: compiler.nodes, root })
    }

    /// The fields of a record, or of the first record in a union.
    pub fn fields(&self, id: NodeId) -> Option<&[Field]> {
        match &self.nodes[id] {
            Node::Record(fields, _) => Some(fields),
            Node::Union(branches) => branches.iter().find_map(|&branch| self.fields(branch)),
            _ => None,
        }
    }
}

#[derive(Default)]
struct Compiler {
    nodes: Vec<Node>,
    named: HashMap<String, NodeId>,
}

impl Compiler {
    fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn compile(&mut self, json: &Json, namespace: &str) -> Result<NodeId, String> {
        let kind = match json {
            Json::Array(branches) if branches.iter().any(Json::is_array) => {
                return Err("a union holds a union".into());
            }
            Json::Array(branches) => {
                let branches = branches.iter().map(|branch| self.compile(branch, namespace));
                let branches = branches.collect::<Result<_, _>>()?;
                return Ok(self.add(Node::Union(branches)));
            }
            Json::Object(_) if !json["type"].is_string() => {
                return self.compile(&json["type"], namespace);
            }
            _ => json.as_str().or(json["type"].as_str()).ok_or("a type is missing")?,
        };
        let logical = json["logicalType"].as_str().unwrap_or_default();
        let node = match kind {
            "null" => Node::Null,
            "boolean" => Node::Boolean,
            "int" | "long" => Node::Integer(integer(logical)),
            "float" => Node::Float,
            "double" => Node::Double,
            "bytes" => Node::Binary(None, binary(json, logical, None)?),
            "string" => Node::String(match logical {
                "number" => Text::Number,
                "json" => Text::Json,
                _ => Text::Plain,
            }),
            "array" => Node::Array(self.compile(&json["items"], namespace)?),
            "map" => Node::Map(self.compile(&json["values"], namespace)?),
            "record" | "error" | "enum" | "fixed" if json.is_object() => {
                return self.define(json, kind, logical, namespace);
            }
            name => {
                let found = self.named.get(&format!("{namespace}.{name}")).or(self.named.get(name));
                return found.copied().ok_or_else(|| format!("the type `{name}` is not defined"));
            }
        };
        Ok(self.add(node))
    }

    /// The name is known before the fields are compiled, as they may use it.
    fn define(
        &mut self,
        json: &Json,
        kind: &str,
        logical: &str,
        namespace: &str,
    ) -> Result<NodeId, String> {
        let name = json["name"].as_str().ok_or_else(|| format!("a {kind} has no name"))?;
        let namespace = json["namespace"].as_str().unwrap_or(namespace);
        let (namespace, name) = name.rsplit_once('.').unwrap_or((namespace, name));
        let id = self.add(Node::Null);
        self.named.insert(format!("{namespace}.{name}"), id);
        let list = |key: &str| json[key].as_array().ok_or_else(|| format!("`{name}` has no {key}"));
        self.nodes[id] = match kind {
            "enum" => {
                let symbols = list("symbols")?.iter().map(|symbol| symbol.as_str().map(Into::into));
                Node::Enum(symbols.collect::<Option<_>>().ok_or("a symbol is no string")?)
            }
            "fixed" => {
                let size = json["size"].as_u64().ok_or_else(|| format!("`{name}` has no size"))?;
                Node::Binary(Some(size as usize), binary(json, logical, Some(size))?)
            }
            _ => {
                let mut fields = Vec::new();
                for field in list("fields")? {
                    let name = field["name"].as_str().ok_or("a field has no name")?.to_owned();
                    fields.push(Field { name, node: self.compile(&field["type"], namespace)? });
                }
                let meaning = self.record(name, &fields).unwrap_or(Record::Plain);
                Node::Record(fields, meaning)
            }
        };
        Ok(id)
    }

    /// A record that has a known name but other fields stays an object, so that none is lost.
    fn record(&self, name: &str, fields: &[Field]) -> Option<Record> {
        let positions = |names: &[&str]| -> Option<Vec<usize>> {
            let position = |field: &Field| names.iter().position(|name| *name == field.name);
            fields.iter().map(position).collect()
        };
        let wrapper = |names: &[&str]| {
            positions(names)?.iter().position(|&position| position == 0).map(Record::Wrapper)
        };
        let compound = match name {
            "varchar" => return wrapper(&["value", "length"]),
            "year" => return wrapper(&["year"]),
            _ if name.starts_with("multidimensionalArray") => {
                return positions(&["nestedArray", "elementValue"]).map(|_| Record::ArrayLevel);
            }
            "calendarDate" => Compound::CalendarDate,
            "datetime" => Compound::DateTime,
            "timestampTz" => Compound::TimestampTz,
            "timeTz" => Compound::TimeTz,
            "interval" => Compound::Interval,
            "intervalNano" => Compound::IntervalNano,
            _ => return None,
        };
        let is_whole = fields.len() == compound.parts().len()
            && fields.iter().all(|field| self.is_integer(field.node));
        positions(compound.parts()).filter(|_| is_whole).map(|at| Record::Compound(compound, at))
    }

    fn is_integer(&self, id: NodeId) -> bool {
        match &self.nodes[id] {
            Node::Integer(_) => true,
            Node::Union(branches) => branches.iter().any(|&branch| self.is_integer(branch)),
            _ => false,
        }
    }
}

fn integer(logical: &str) -> Integer {
    match logical.strip_prefix("local-").unwrap_or(logical) {
        "date" => Integer::Date,
        "timestamp-millis" => Integer::TimestampMillis,
        "timestamp-micros" => Integer::TimestampMicros,
        "timestamp-nanos" => Integer::TimestampNanos,
        "time-millis" => Integer::TimeMillis,
        "time-micros" => Integer::TimeMicros,
        "time-interval-micros" => Integer::IntervalMicros,
        _ => Integer::Plain,
    }
}

fn binary(json: &Json, logical: &str, size: Option<u64>) -> Result<Binary, String> {
    Ok(match (logical, size) {
        ("decimal", _) => {
            let scale = json.get("scale").map_or(Some(0), Json::as_u64);
            let scale = scale.filter(|&scale| scale <= LARGEST_SCALE);
            Binary::Decimal { scale: scale.ok_or("a decimal's scale is not 0 to 16383")? as usize }
        }
        ("big-decimal", None) => Binary::BigDecimal,
        ("uuid", Some(16)) => Binary::Uuid,
        ("duration", Some(12)) => Binary::Duration,
        _ => Binary::Plain,
    })
}
