//! Sources whose splits every worker reads for itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use spanferry::beam::*;
use spanferry::job::io::*;

use super::sorted;
use crate::support::Project;

/// Gives each split's number of items, and notes how many were ever in flight.
#[derive(Clone, Default)]
struct Flood {
    in_flight: Arc<AtomicUsize>,
    most: Arc<AtomicUsize>,
}

impl SplitReader for Flood {
    type Split = u32;
    type Item = u32;

    async fn read(&self, items: u32, out: SplitOutput<u32>) -> Result<(), BoxError> {
        for item in 0..items {
            self.most.fetch_max(self.in_flight.fetch_add(1, SeqCst), SeqCst);
            out.emit(item, 4 << 20).await;
        }
        Ok(())
    }
}

impl AsyncDoFn for Flood {
    type Input = u32;
    type Outputs = Output<u32>;

    fn concurrency(&self) -> usize {
        1
    }

    fn process(&mut self, item: u32) -> BoxFuture<'static, Result<Output<u32>, BoxError>> {
        let in_flight = self.in_flight.clone();
        Box::pin(async move {
            tokio::time::sleep(std::time::Duration::from_micros(100)).await;
            in_flight.fetch_sub(1, SeqCst);
            Ok(Output::from_iter([item]))
        })
    }
}

#[test]
fn a_split_larger_than_the_budget_waits_for_a_slow_step_in_another_process() {
    let (flood, splits) = (Flood::default(), [200, 0, 3, 150, 40, 40, 1, 90, 2]);
    let found = TestPipeline::on_cluster(2, 2).run(|pipeline| {
        (pipeline.apply("splits", Create::of(splits)))
            .apply("read", ReadSplits::new(flood.clone()))
            .apply("to one worker", Exchange::by(|_: &u32| 3))
            .apply("slowly", AsyncParDo::new(flood.clone()))
    });
    assert_eq!(sorted(found.unwrap()), sorted(splits.into_iter().flat_map(|items| 0..items)));
    // Sixteen fit in a process's budget, and each of eight readers has three more in hand.
    assert!(flood.most.load(SeqCst) <= 2 * 16 + 8 * 3, "{:?}", flood.most);
}

/// Gives the process that it was built for.
struct Whose(usize);

impl SplitReader for Whose {
    type Split = u8;
    type Item = usize;

    async fn read(&self, split: u8, out: SplitOutput<usize>) -> Result<(), BoxError> {
        assert!(split < 100, "no such split");
        out.emit(self.0, 0).await;
        Ok(())
    }
}

#[test]
fn every_process_reads_its_share_and_a_failure_names_the_step() {
    let read = |splits: std::ops::Range<u8>, is_local| {
        let built = AtomicUsize::new(0);
        TestPipeline::on_cluster(2, 2).run(|pipeline| {
            let read = ReadSplits::new(Whose(built.fetch_add(1, SeqCst))).within_process(is_local);
            pipeline.apply("splits", Create::of(splits.clone())).apply("read", read)
        })
    };
    assert_eq!(sorted(read(0..8, false).unwrap()), [0, 0, 0, 0, 1, 1, 1, 1]);
    assert_eq!(read(0..8, true).unwrap(), [0; 8]);
    let error = read(99..101, false).unwrap_err().to_string();
    assert_eq!(error, "transform `read` failed: panicked: no such split");
}

#[test]
fn ranges_of_a_text_file_meet_and_a_bad_line_keeps_its_number() {
    const RANGE: usize = 8 << 20;
    // A line ends with the first range, one spans all of the third, and the last has no end.
    let lengths = [RANGE - 4, 2, 0, RANGE - 10, RANGE + 100, 5];
    let mut text = lengths.map(|length| "x".repeat(length)).join("\n").into_bytes();
    text.extend(b"\n\xFF\nend");
    let project = Project::new();
    project.write("in", text);
    let path = project.path("in").display().to_string();
    let found = TestPipeline::on_cluster(2, 1).run(|pipeline| {
        let read = pipeline.apply("read", ReadText::from(&path).shared());
        let good = read.elements.apply("length", Map::new(|line: String| Ok(line.len())));
        let bad = read.unreadable.apply("number", Map::new(|bad: Unreadable| Err(bad.record)));
        pipeline.apply("both", Flatten::of([good, bad]))
    });
    assert_eq!(sorted(found.unwrap()), sorted(lengths.map(Ok).into_iter().chain([Ok(3), Err(7)])));
}

#[test]
fn ranges_of_an_avro_file_meet_and_a_bad_record_keeps_its_number() {
    let schema = apache_avro::Schema::parse_str(r#"["null", "string"]"#).unwrap();
    let mut writer = apache_avro::Writer::new(&schema, Vec::new()).unwrap();
    for number in 1..=40 {
        writer.append_ser((number != 39).then(|| "x".repeat(500_000 + number))).unwrap();
    }
    let project = Project::new();
    project.write("in", writer.into_inner().unwrap());
    let path = project.path("in").display().to_string();
    let found = TestPipeline::on_cluster(2, 1).run(|pipeline| {
        let read = pipeline.apply("read", ReadAvro::<String>::from(&path).shared());
        let good = read.elements.apply("length", Map::new(|text: String| Ok(text.len() - 500_000)));
        let bad = read.unreadable.apply("number", Map::new(|bad: Unreadable| Err(bad.record)));
        pipeline.apply("both", Flatten::of([good, bad]))
    });
    assert_eq!(sorted(found.unwrap()), sorted((1..=38).chain([40]).map(Ok).chain([Err(39)])));
}
