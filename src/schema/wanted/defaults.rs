//! The values that the target makes by itself: defaults, counters and generated columns.

use super::{Context, Design, Placed};
use crate::db::driver::{self, Kind};
use crate::mapping::convert::{Cast, Scratch};
use crate::model::{self, Dialect, RowBuilder, Type, Value};
use crate::schema::expression::{self, Constant, Parsed, Translator, Untranslatable};
use crate::schema::notes::Severity;
use crate::schema::object::{Definition, Initial};

type Result<T> = expression::Result<T>;

pub fn add(design: &mut Design, context: &mut Context<'_>) {
    let source = design.source.clone();
    for at in 0..design.columns.len() {
        let placed = &design.columns[at];
        let Some(column) = placed.copied(&source) else {
            // The application knows nothing of the column that numbers a keyless table's rows.
            let from = placed.projected.as_ref().and_then(|it| it.source.position());
            if from == Some(source.columns.len()) && placed.column.kind == Type::Int64 {
                design.add_rule(&placed.name.clone(), Definition::Default(Initial::Counter));
            }
            continue;
        };
        let (name, place) = (placed.name.clone(), format!("{}.{}", source.name, column.name));
        if let Some(text) = &column.generated {
            match generated(design, placed, column, text, context) {
                Ok(sql) => make_generated(design, at, sql, context.dialect),
                Err(cause) => {
                    let message = "Generated in the source, and a plain column in Spanner; the \
                                   application must write it:";
                    context.notes.add(Severity::Writes, message, format_args!("{place} ({cause})"));
                }
            }
            continue;
        }
        let initial = initial(design, placed, column, context).unwrap_or_else(|cause| {
            let message = "Not carried over (default); the application must give the value:";
            let text = column.default.as_deref().unwrap_or_default();
            context.notes.add(Severity::Writes, message, format_args!("{place}: {text} ({cause})"));
            None
        });
        if initial == Some(Initial::Counter) {
            let message = "Spanner's counters give large numbers in no order. Do not sort by \
                           these, and keep them in 64 bits:";
            context.notes.add(Severity::Statements, message, &place);
        }
        if column.stamps_updates && initial != Some(Initial::Stamp) {
            let message = "Not carried over (ON UPDATE CURRENT_TIMESTAMP): only the Spanner \
                           service has it, and only for a TIMESTAMP with that default. Each UPDATE \
                           must set:";
            context.notes.add(Severity::Writes, message, &place);
        }
        if let Some(initial) = initial {
            design.add_rule(&name, Definition::Default(initial));
        }
    }
}

fn refuse<T>(cause: &str) -> Result<T> {
    Err(Untranslatable(cause.into()))
}

fn generated(
    design: &Design,
    placed: &Placed,
    column: &driver::Column,
    text: &str,
    context: &Context<'_>,
) -> Result<String> {
    let source = &design.source;
    let keys = context.inputs.catalog.tables.iter().flat_map(|table| &table.foreign_keys);
    let is_linked =
        |key: &driver::ForeignKey| placed.position.is_some_and(|at| key.columns.contains(&at));
    let is_referred_to = |key: &driver::ForeignKey| {
        key.parent == source.name
            && key.parent_columns.iter().any(|it| it.eq_ignore_ascii_case(&column.name))
    };
    let is_seen =
        design.relation.columns.iter().any(|(name, sql)| *name == column.name && sql.is_some());
    if placed.projected.as_ref().is_some_and(|it| it.is_plain) {
        return refuse("`plain_columns` lists it");
    } else if design.key.iter().any(|part| part.column == placed.name)
        || source.foreign_keys.iter().any(is_linked)
        || keys.into_iter().any(is_referred_to)
    {
        return refuse("it is part of a key");
    } else if !design.is_uniform() || !is_seen {
        return refuse("the mapping changes its values, or merges its table");
    }
    let mut translator = Translator::over(context.around, &design.relation);
    let sql = translator.stored(&Parsed::new(source.engine, text)?, column, &placed.column.kind)?;
    match translator.is_certain() {
        _ if translator.reads.is_empty() => refuse("it reads no column"),
        true => Ok(sql),
        false => refuse("Spanner would compute another value for some rows"),
    }
}

/// Spanner asks a write for every `NOT NULL` column, so a check stands in for that.
fn make_generated(design: &mut Design, at: usize, sql: String, dialect: Dialect) {
    let placed = &mut design.columns[at];
    placed.column.generated = Some(sql);
    if !std::mem::replace(&mut placed.nullable, true) {
        let name = placed.name.clone();
        let check = Definition::Check(format!("{} IS NOT NULL", dialect.quote(&name)));
        design.add_rule(&format!("{name}_not_null"), check);
    }
}

fn initial(
    design: &Design,
    placed: &Placed,
    column: &driver::Column,
    context: &Context<'_>,
) -> Result<Option<Initial>> {
    let (kind, features) = (&placed.column.kind, context.inputs.target.features);
    let engine = design.source.engine;
    let parsed = column.default.as_ref().map(|text| Parsed::new(engine, text));
    let translate =
        |parsed: &Parsed| Translator::apart(context.around).stored(parsed, column, kind);
    if column.auto_increment {
        // A sequence that several columns share keeps its name.
        let shared = parsed.and_then(|it| translate(&it.ok()?).ok());
        return match (shared, kind) {
            (Some(sql), _) => Ok(Some(Initial::Expression(sql))),
            (_, Type::Int64 | Type::Numeric | Type::PgNumeric | Type::String(None)) => {
                Ok(Some(Initial::Counter))
            }
            _ => refuse("Spanner cannot count up its type"),
        };
    }
    let Some(parsed) = parsed.transpose()? else { return Ok(None) };
    if column.is_default_garbled {
        return refuse("the server does not show it exactly");
    }
    let sql = match parsed.constant() {
        Some(Constant::Null) => return Ok(None),
        Some(_)
            if context.dialect == Dialect::PostgreSql
                && has_json(kind)
                && !features.jsonb_literals =>
        {
            return refuse("the emulator takes no jsonb literal");
        }
        Some(constant) => match constant_of(design, placed, column, &constant, context.dialect)? {
            sql if sql == "NULL" => return Ok(None),
            sql => sql,
        },
        // Such a column refuses a time in the future, and east of UTC a `DATETIME` is one.
        None if parsed.is_now()
            && column.stamps_updates
            && column.declared.starts_with("timestamp")
            && features.on_update
            && !is_read(&design.source, &column.name)
            && *kind == Type::Timestamp =>
        {
            return Ok(Some(Initial::Stamp));
        }
        None if parsed.is_new_uuid() => new_uuid(placed, column, context.dialect)?,
        None if placed.column.basis.spelling.is_some() => {
            return refuse("its values are respelled");
        }
        None => translate(&parsed)?,
    };
    Ok(Some(Initial::Expression(sql)))
}

/// Spanner lets no check or generated column read one that takes the commit's time.
fn is_read(table: &driver::Table, column: &str) -> bool {
    let terms =
        table.indexes.iter().flat_map(|index| &index.terms).filter_map(|term| match &term.value {
            driver::Indexed::Expression(text) => Some(text),
            _ => None,
        });
    let generated = table.columns.iter().filter_map(|it| it.generated.as_ref());
    let mut texts = table.checks.iter().map(|it| &it.expression).chain(generated).chain(terms);
    texts.any(|text| text.to_lowercase().contains(&column.to_lowercase()))
}

fn has_json(kind: &Type) -> bool {
    *kind == Type::Json || matches!(kind, Type::Array(of) if **of == Type::Json)
}

/// The value that the job would write for a row that took the default in the source.
fn constant_of(
    design: &Design,
    placed: &Placed,
    column: &driver::Column,
    constant: &Constant,
    dialect: Dialect,
) -> Result<String> {
    let constant = match (constant, &column.kind) {
        // MySQL prints text with characters of four bytes in hexadecimal.
        (Constant::Bytes(bytes), Kind::Text { .. }) => match String::from_utf8(bytes.clone()) {
            Ok(text) => Constant::Text(text),
            Err(_) => return refuse("it is not UTF-8"),
        },
        _ => constant.clone(),
    };
    let (Some(row), Some(projected)) =
        (constant.stored_in(column, design.source.engine), &placed.projected)
    else {
        return refuse("the source rounds or converts it");
    };
    let kind = &placed.column.kind;
    let own = model::Column {
        nullable: placed.nullable,
        ..model::Column::plain(&placed.name, kind.clone())
    };
    let (cast, mut out) = (
        Cast::of(&own, dialect, false, projected, &design.projection.shape),
        RowBuilder::default(),
    );
    match cast.push(row.view().get(0), &mut out, &mut Scratch::default()) {
        // The emulator knows no cast to `real`, and rounds a wider float by itself.
        Ok(()) => match (out.view().get(0), kind, dialect) {
            (Value::Float32(float), _, Dialect::PostgreSql) => {
                expression::literal(Value::Float(float.into()), &Type::Float64, dialect)
            }
            (_, Type::Array(of), Dialect::PostgreSql) if **of == Type::Float32 => {
                refuse("the emulator takes no such literal")
            }
            (value, ..) => expression::literal(value, kind, dialect),
        },
        Err(_) => refuse("Spanner has no such value"),
    }
}

fn new_uuid(placed: &Placed, column: &driver::Column, dialect: Dialect) -> Result<String> {
    let (text, is_google) = (expression::new_uuid(dialect), dialect == Dialect::GoogleSql);
    let digits = format!("REPLACE({text}, '-', '')");
    Ok(match (placed.column.basis.spelling.as_deref(), &placed.column.kind) {
        (Some("hex"), Type::String(_)) => digits,
        (Some("bytes"), Type::Bytes(_)) if is_google => format!("FROM_HEX({digits})"),
        (None, Type::String(length)) if length.is_none_or(|it| it >= 36) => text.into(),
        (None, Type::Uuid) if is_google => "NEW_UUID()".into(),
        (None, Type::Uuid) => "gen_random_uuid()".into(),
        _ => return refuse(&format!("Spanner makes no UUID in this form of {}", column.declared)),
    })
}
