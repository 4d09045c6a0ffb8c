//! Keeps each customer's order total current in Spanner, from a stream of changes to orders.
//!
//!     cargo run --example order_totals -- pipelines/order_totals/pipeline.toml [--follow] [--state DIR]
//!
//! The source has `orders(id, customer_id, cents)`. An order that is updated, moved to another
//! customer or deleted is retracted from the total that it was in.

use clap::Parser;
use spanferry::beam::*;
use spanferry::job::io::{
    ChangeVersion, Committed, ReadChanges, RowChange, StatePath, WriteDeadLetters, WriteSpanner,
    Written,
};
use spanferry::job::{Op, PipelineFile, Value};

#[derive(Parser)]
struct Arguments {
    /// The pipeline file that names the source and the target
    pipeline: String,
    /// A folder for what could not be read or written
    #[arg(long, default_value = "dlq")]
    letters: String,
    /// Go on without end
    #[arg(long)]
    follow: bool,
    /// A folder for checkpoints; without one, every run reads all input again
    #[arg(long)]
    state: Option<String>,
    #[command(flatten)]
    standard: StandardOptions,
}

/// A customer and an amount in cents.
type Order = (i64, i64);

#[derive(Clone)]
struct Orders;

impl DoFn for Orders {
    type Input = RowChange;
    type Outputs = Output<Upsert<i64, Order, ChangeVersion>>;

    fn process(&mut self, change: RowChange, out: &mut Self::Outputs) -> Result<(), BoxError> {
        let number = |column| match change.get(column) {
            Some(Value::Int(number)) => Ok(number),
            _ => Err(format!("an order's `{column}` is not a whole number")),
        };
        if change.table() == "orders" {
            let value = match change.op() {
                Op::Delete => None,
                _ => Some((number("customer_id")?, number("cents")?)),
            };
            out.emit(Upsert { key: number("id")?, version: change.version(), value });
        }
        Ok(())
    }
}

fn total(_customer: &i64, amounts: &[(Option<i64>, i64)]) -> (i64, i64) {
    let orders = amounts.iter().filter_map(|&(cents, times)| Some((times, cents? * times)));
    orders.fold((0, 0), |sum, (times, cents)| (sum.0 + times, sum.1 + cents))
}

fn row(Upsert { key, version, value }: Upsert<i64, (i64, i64)>) -> RowChange {
    let (orders, cents) = value.unwrap_or_default();
    let columns = [("customer_id", key), ("orders", orders), ("cents", cents)];
    RowChange::upsert(
        "order_totals",
        version,
        columns.map(|(name, number)| (name, Value::Int(number))),
    )
}

pub fn build(
    pipeline: &Pipeline,
    read: ReadChanges,
    write: WriteSpanner,
    letters: &str,
) -> Written {
    let changes = pipeline.apply("read", read);
    let upserts = changes.rows.apply("orders", ParDo::new(Orders));
    // Everyone who ever had an order keeps a total. Otherwise, without checkpoints, a customer whose
    // last order was deleted while the job was down would not be seen again, and keep the old one.
    let customer =
        |upsert: Upsert<i64, Order, ChangeVersion>| upsert.value.map(|(id, _)| ((id, None), 1));
    let customers = upserts.apply("customers", FlatMap::new(customer)).apply("ever", Accumulate);
    let written = upserts
        .apply("current orders", LatestPerKey)
        .apply("by customer", Map::new(|(_, (id, cents)): (i64, Order)| (id, Some(cents))))
        .apply("with customers", Concat::with(customers))
        .apply("total", Reduce::new(total))
        .apply("changed totals", Upserts)
        .apply("rows", Map::new(row))
        .apply("write", write);
    let unwritten = [changes.severe, written.retry.clone(), written.severe.clone()];
    pipeline.apply("letters", Flatten::of(unwritten)).apply("file", WriteDeadLetters::to(letters));
    written
}

fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let (arguments, runtime) = (Arguments::parse(), tokio::runtime::Runtime::new()?);
    let file = runtime.block_on(PipelineFile::load(&arguments.pipeline))?;
    let mut options = arguments.standard.run_options()?.runtime(runtime.handle().clone());
    if let Some(state) = &arguments.state {
        options = options.checkpoints(StatePath::new(state));
    }
    let result = Pipeline::run_resuming(&options, |pipeline| {
        let read = runtime.block_on(ReadChanges::open(&file))?;
        let read = if arguments.follow { read.follow() } else { read };
        let write = runtime.block_on(WriteSpanner::open(&file))?;
        let applied = pipeline.counter("totals written");
        (build(pipeline, read, write, &arguments.letters).success)
            .apply("count", Map::new(move |commit: Committed| applied.add(commit.applied)));
        Ok(())
    })?;
    println!("{} totals written", result.counters["totals written"]);
    Ok(())
}
