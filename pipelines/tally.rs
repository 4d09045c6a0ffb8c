//! A streaming job that survives a kill: it numbers each occurrence of each word, exactly once.
//!
//!     cargo run --example tally -- --input words --output counts --state state --follow

use clap::Parser;
use spanferry::beam::*;
use spanferry::job::io::{ReadText, StatePath, Unreadable, WriteDeadLetters, WriteJsonLines};

#[derive(Parser)]
struct Arguments {
    /// A folder of *.txt files
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    input: String,
    /// A folder for lines such as {"word":"a","count":3}
    #[arg(long)]
    output: String,
    /// A folder for checkpoints, and for lines that cannot be read
    #[arg(long)]
    state: String,
    /// Wait for more files, without end
    #[arg(long)]
    follow: bool,
    #[command(flatten)]
    standard: StandardOptions,
}

#[derive(Clone, serde::Serialize)]
struct Line {
    word: String,
    count: u64,
}

#[derive(Clone)]
struct Tally;

impl StatefulDoFn for Tally {
    type Key = String;
    type Value = ();
    type State = u64;
    type Outputs = Output<Line>;

    fn process(
        &mut self,
        _: Timestamped<()>,
        word: &mut KeyContext<String, u64>,
        out: &mut Output<Line>,
    ) -> Result<(), BoxError> {
        *word.state() += 1;
        out.emit(Line { word: word.key().clone(), count: *word.state() });
        Ok(())
    }
}

fn words(line: String) -> Vec<Timestamped<(String, ())>> {
    line.split_whitespace().map(|word| Timestamped::new(0, (word.to_owned(), ()))).collect()
}

fn report(line: Unreadable) -> Unreadable {
    eprintln!("{}, line {}, is not counted: {}", line.file, line.record, line.message);
    line
}

fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Arguments { input, output, state, follow, standard } = Arguments::parse();
    let options = standard.run_options()?.checkpoints(StatePath::new(&state));
    Pipeline::run_resuming(&options, |pipeline| {
        let files = ReadText::from(&format!("{input}/*.txt")).incremental();
        let lines = pipeline.apply("read", if follow { files.follow() } else { files });
        let letters = WriteDeadLetters::to(&format!("{state}/unreadable"));
        lines.unreadable.apply("report", Map::new(report)).apply("file", letters);
        (lines.elements)
            .apply("split", FlatMap::new(words))
            .apply("tally", StatefulParDo::saved(Tally))
            .apply("write", WriteJsonLines::to(&output));
        Ok(())
    })?;
    Ok(())
}
