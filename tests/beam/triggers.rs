//! Triggers, processing time and joins of many inputs. A test that names a section of Beam's
//! programming guide follows its rules. Those of accumulation and `CoGroupByKey` have its data too.

use std::time::Duration;

use spanferry::beam::Timing::{Early, Late, OnTime};
use spanferry::beam::*;

use super::{sorted, stream};

const MINUTE: Duration = Duration::from_secs(60);

fn at(seconds: u64, value: u32) -> Timestamped<((), u32)> {
    Timestamped::new(seconds * 1000, ((), value))
}

/// A window's bounds in seconds, its pane, and the values.
type Fired = ((u64, u64), (u64, Timing, bool), Vec<u32>);

fn fire(events: &PCollection<Timestamped<((), u32)>>, windows: Triggered) -> PCollection<Fired> {
    let flatten = |Paned { window, pane, value: ((), values) }| {
        let Pane { index, timing, is_last } = pane;
        ((window.start / 1000, window.end / 1000), (index, timing, is_last), values)
    };
    events.apply("window", windows).kept.apply("group", GroupByKey).apply("flat", Map::new(flatten))
}

/// "Window accumulation modes".
#[test]
fn a_pane_after_every_three_elements_accumulates_or_discards() {
    let values = [5, 8, 3, 15, 19, 23, 9, 13, 10];
    let threes = Trigger::after_watermark().early(Firing::AfterCount(3));
    for (trigger, panes) in
        [(threes.accumulating(), [0..3, 0..6, 0..9, 0..9]), (threes, [0..3, 3..6, 6..9, 9..9])]
    {
        let expected = panes.into_iter().zip(0..).map(|(part, index)| {
            let timing = if index < 3 { Early } else { OnTime };
            ((0, 600), (index, timing, index == 3), values[part].to_vec())
        });
        TestPipeline::assert_elements(expected, |pipeline| {
            let events = pipeline.apply("events", Create::of(values.map(|value| at(1, value))));
            fire(&events, WindowInto::fixed(10 * MINUTE).triggering(trigger))
        });
    }
}

/// "Watermarks and late data": five-minute windows, and a record of 3:38 that comes at 5:34.
#[test]
fn a_late_element_gives_a_pane_within_the_allowed_lateness_and_is_dropped_after_it() {
    let script = vec![
        (0, vec![at(100, 1)]),
        (304_000, vec![at(218, 2)]),
        (359_999, vec![at(10, 3), at(20, 4), at(30, 5)]),
        (360_000, vec![at(218, 6)]),
    ];
    let (windows, none) = (WindowInto::fixed(5 * MINUTE), Trigger::after_watermark());
    let check = |trigger, panes: &[(Timing, bool, &[u32])], dropped: &[u32]| {
        let expected = panes.iter().zip(0..).map(|(&(timing, is_last, values), index)| {
            ((0, 300), (index, timing, is_last), values.to_vec())
        });
        let events = |pipeline: &Pipeline| pipeline.apply("events", stream(&script));
        TestPipeline::assert_elements(expected, |it| {
            fire(&events(it), windows.triggering(trigger))
        });
        TestPipeline::assert_elements(dropped.to_vec(), |pipeline| {
            let dropped = events(pipeline).apply("window", windows.triggering(trigger)).dropped;
            dropped
                .apply("value", Map::new(|it: Windowed<Timestamped<((), u32)>>| it.value.value.1))
        });
    };
    check(none, &[(OnTime, true, &[1])], &[2, 3, 4, 5, 6]);
    let (lenient, first) = (none.allowed_lateness(MINUTE), (OnTime, false, [1].as_slice()));
    let each = [&[2], &[3], &[4], &[5]].map(|value| (Late, false, value.as_slice()));
    check(lenient, &[[first].as_slice(), &each].concat(), &[6]);
    let threes = [first, (Late, false, &[1, 2, 3, 4]), (Late, true, &[1, 2, 3, 4, 5])];
    check(lenient.late(Firing::AfterCount(3)).accumulating(), &threes, &[6]);
}

#[test]
fn a_late_element_joins_two_sessions_and_an_empty_window_has_no_pane_on_time() {
    let script = vec![
        (0, vec![at(0, 1), at(100, 2)]),
        (200_000, vec![at(50, 3)]),
        (400_000, vec![at(300, 4)]),
    ];
    let expected = [
        ((0, 60), (0, OnTime, false), vec![1]),
        ((100, 160), (0, OnTime, false), vec![2]),
        ((0, 160), (0, Late, false), vec![1, 2, 3]),
        ((300, 360), (0, Late, false), vec![4]),
    ];
    let trigger = Trigger::after_watermark().allowed_lateness(3 * MINUTE).accumulating();
    TestPipeline::assert_elements(expected, |pipeline| {
        let events = pipeline.apply("events", stream(&script));
        fire(&events, WindowInto::sessions(MINUTE).triggering(trigger))
    });
}

#[test]
fn a_session_takes_an_element_until_its_end_has_expired() {
    for (lateness, watermark, timing) in
        [(3 * MINUTE, 249_999, Late), (Duration::ZERO, 10_001, OnTime)]
    {
        let expiry = 70_000 + lateness.as_millis() as u64;
        let script = vec![(watermark, vec![at(10, 1)]), (expiry, vec![at(10, 2)])];
        let sessions = WindowInto::sessions(MINUTE);
        let sessions = sessions.triggering(Trigger::after_watermark().allowed_lateness(lateness));
        TestPipeline::assert_elements([((10, 70), (0, timing, timing == OnTime), vec![1])], |it| {
            fire(&it.apply("events", stream(&script)), sessions)
        });
    }
}

/// Emits each list, and waits with its watermark at 0 until the counter `results` has risen.
struct Stalled(Vec<Vec<u32>>);

impl Source for Stalled {
    type Item = Timestamped<((), u32)>;

    async fn run(self, mut out: SourceOutput<Self::Item>) -> Result<(), BoxError> {
        for (values, before) in self.0.into_iter().zip(0..) {
            out.emit_all(values.into_iter().map(|value| at(0, value)).collect(), 0).await;
            let results = out.counters().counter("results");
            let risen = async {
                while results.get() == before {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            };
            tokio::time::timeout(MINUTE, risen).await?;
        }
        Ok(())
    }
}

fn while_stalled<T: Element + Ord>(
    build: impl Fn(&PCollection<Timestamped<((), u32)>>) -> PCollection<T>,
) -> Vec<T> {
    let found = TestPipeline::on_workers(3).run(|pipeline| {
        let events = pipeline.apply("events", Read::from(Stalled(vec![vec![1, 2], vec![3]])));
        let counter = pipeline.counter("results");
        build(&events).apply("count", Map::new(move |result: T| (counter.add(1), result).1))
    });
    sorted(found.unwrap())
}

/// "Processing time triggers".
#[test]
fn an_early_pane_comes_by_the_clock_while_the_watermark_stands_still() {
    let trigger = Trigger::after_watermark().early(Firing::AfterDelay(Duration::from_millis(30)));
    assert_eq!(
        while_stalled(|events| fire(events, WindowInto::fixed(MINUTE).triggering(trigger))),
        [
            ((0, 60), (0, Early, false), vec![1, 2]),
            ((0, 60), (1, Early, false), vec![3]),
            ((0, 60), (2, OnTime, true), vec![]),
        ]
    );
}

/// "Batching RPCs": the first element of a batch sets a timer, which sends the batch.
#[derive(Clone)]
pub struct Batches(pub u64);

impl StatefulDoFn for Batches {
    type Key = ();
    type Value = u32;
    type State = Vec<u32>;
    type Outputs = Output<Vec<u32>>;

    fn process(
        &mut self,
        element: Timestamped<u32>,
        key: &mut KeyContext<(), Vec<u32>>,
        _: &mut Self::Outputs,
    ) -> Result<(), BoxError> {
        if key.state().is_empty() {
            key.set_processing_timer(key.processing_time() + self.0);
            key.set_processing_timer(0);
            key.cancel_processing_timer(0);
        }
        key.state().push(element.value);
        Ok(())
    }

    fn on_processing_timer(
        &mut self,
        time: u64,
        key: &mut KeyContext<(), Vec<u32>>,
        out: &mut Self::Outputs,
    ) -> Result<(), BoxError> {
        assert!(time > 0, "a cancelled timer fired");
        out.emit(key.take_state());
        Ok(())
    }
}

#[test]
fn a_processing_time_timer_sends_a_batch_when_it_is_due_or_the_input_ends() {
    /// Emits a batch, moves on just enough for it to be processed, and waits for its result.
    struct Waves;

    impl Source for Waves {
        type Item = Timestamped<((), u32)>;

        async fn run(self, mut out: SourceOutput<Self::Item>) -> Result<(), BoxError> {
            for (values, time) in [vec![1, 2], vec![3]].into_iter().zip(1..) {
                let began = std::time::Instant::now();
                out.emit_all(values.into_iter().map(|value| at(0, value)).collect(), 0).await;
                out.advance_to(time).await;
                while out.counters().counter("results").get() < time {
                    assert!(began.elapsed() < MINUTE, "the timer did not fire");
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                assert!(began.elapsed() >= Duration::from_millis(249), "the timer fired early");
            }
            Ok(())
        }
    }

    let found = TestPipeline::on_workers(3).run(|pipeline| {
        let counter = pipeline.counter("results");
        (pipeline.apply("events", Read::from(Waves)))
            .apply("batch", StatefulParDo::new(Batches(250)))
            .apply("count", Map::new(move |batch: Vec<u32>| (counter.add(1), batch).1))
    });
    assert_eq!(sorted(found.unwrap()), [vec![1, 2], vec![3]]);

    TestPipeline::assert_elements([vec![1, 2]], |pipeline| {
        let events = pipeline.apply("events", Create::of([at(1, 1), at(2, 2)]));
        events.apply("batch", StatefulParDo::new(Batches(3_600_000)))
    });
}

/// "CoGroupByKey".
#[test]
fn emails_and_phones_are_joined_by_name() {
    let emails = [
        ("amy", "amy@example.com"),
        ("carl", "carl@example.com"),
        ("julia", "julia@example.com"),
        ("carl", "carl@email.com"),
    ];
    let phones = [
        ("amy", "111-222-3333"),
        ("james", "222-333-4444"),
        ("amy", "333-444-5555"),
        ("carl", "444-555-6666"),
    ];
    let expected = [
        "amy; amy@example.com; 111-222-3333, 333-444-5555",
        "carl; carl@email.com, carl@example.com; 444-555-6666",
        "james; ; 222-333-4444",
        "julia; julia@example.com; ",
    ];
    TestPipeline::assert_elements(expected.map(String::from), |it| {
        let [emails, phones] = [emails, phones].map(|pairs| {
            it.apply("pairs", Create::of(pairs.map(|(name, it)| (name.to_owned(), it.to_owned()))))
        });
        let show = |(name, (emails, phones)): (String, (Vec<String>, Vec<String>))| {
            format!("{name}; {}; {}", sorted(emails).join(", "), sorted(phones).join(", "))
        };
        emails.apply("join", CoGroupByKey::with(phones)).apply("show", Map::new(show))
    });
}

#[test]
fn four_collections_are_joined() {
    let expected = [
        ('a', (vec![1], vec!['x', 'x'], vec![], vec![()])),
        ('b', (vec![2, 2], vec!['y'], vec![true], vec![])),
        ('c', (vec![], vec!['z'], vec![], vec![])),
        ('d', (vec![3], vec![], vec![], vec![])),
        ('e', (vec![], vec![], vec![], vec![()])),
    ];
    TestPipeline::assert_elements(expected, |it| {
        let numbers = it.apply("numbers", Create::of([('a', 1), ('b', 2), ('d', 3), ('b', 2)]));
        let letters =
            it.apply("letters", Create::of([('a', 'x'), ('c', 'z'), ('a', 'x'), ('b', 'y')]));
        let flags = it.apply("flags", Create::of([('b', true)]));
        let marks = it.apply("marks", Create::of([('a', ()), ('e', ())]));
        numbers.apply("join", CoGroupByKey::with(letters).and(flags).and(marks))
    });
}
