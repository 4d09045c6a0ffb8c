//! Supersedes the severe letters whose rows the source has since changed or deleted.
//!
//! A change that cannot be converted never reaches the guard, so replaying it can never show that it
//! no longer matters. This asks what the guard would: a letter is outdated once the target has a
//! newer version of each key that it is about. A key that the target cannot hold has no version
//! there. Its letters are outdated once they tell that the row came and went.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::dead_letter::{Letter, Tally};
use crate::format::flat;
use crate::model::{Change, Fault, Op, Reason, Row, Shape, Tag, Value, Version, VersionKind};
use crate::run::checkpoint::Standing;
use crate::run::coordinator::Coordinator;
use crate::run::coordinator::epochs::Flight;
use crate::run::messages::Input;
use crate::sink::guarded::repair::Signal;
use crate::source::{Feedback, Newest};

/// The numbers of a letter's file, and of its line there.
type Line = (usize, usize);

/// What a letter says of one key.
struct Mention {
    line: Line,
    shape: Arc<Shape>,
    version: Version,
    step: Step,
    /// The whole row, if the source is to be asked whether it still has it so; else the key alone.
    row: Row,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Inserted,
    Updated,
    Deleted,
    MovedIn,
    MovedOut,
}

/// The mentions that the target has not outdated, by shard, table and key.
type Open = HashMap<(Option<String>, String, Row), (Newest, Vec<Mention>)>;

impl Coordinator {
    /// Nothing may be in flight.
    pub(in crate::run::coordinator) async fn supersede_outdated(&mut self) -> Result<(), Fault> {
        self.finish_save().await?;
        let mut files = self.parts.letters.list(Tag::Severe).await?;
        files.retain(|file| self.checkpoint.head.standing(file) == Standing::Live);
        let (mut outdated, mut open) = (HashSet::new(), Open::new());
        for (number, file) in files.iter().enumerate() {
            let letters = self.parts.letters.read(file).await?;
            self.look_up(number, letters, &mut outdated, &mut open).await?;
        }
        let (mut stuck, mut ended) = (Vec::new(), Vec::<Vec<Line>>::new());
        for (newest, mut mentions) in open.into_values() {
            mentions.sort_by(|one, other| one.version.compare(&other.version));
            let steps = mentions.first().zip(mentions.last()).map(|(a, z)| (a.step, z.step));
            if let Some((Step::Inserted | Step::MovedIn, Step::Deleted | Step::MovedOut)) = steps
                && newest == Newest::Unfit
            {
                ended.push(mentions.iter().map(|mention| mention.line).collect());
                continue;
            }
            mentions.iter().for_each(|mention| _ = outdated.remove(&mention.line));
            // No later change in the log would settle half of a move, or a cascade that is not logged.
            let is_stuck = |last: &Mention| match last.step {
                Step::Deleted => false,
                Step::MovedIn | Step::MovedOut => newest != Newest::Unknown,
                Step::Inserted | Step::Updated => self.changes_unlogged(&last.shape),
            };
            stuck.extend(mentions.pop().filter(is_stuck).map(|last| (last.shape, last.row)));
        }
        // Only together do such letters tell that their row came and went.
        while let Some(at) =
            ended.iter().position(|all| !all.iter().all(|it| outdated.contains(it)))
        {
            ended.swap_remove(at).iter().for_each(|line| _ = outdated.remove(line));
        }
        if let Some(feed) = &mut self.feed {
            feed.feedback(Feedback::Reread(stuck))?;
        }

        let touched: HashSet<_> = outdated.iter().map(|&(file, _)| file).collect();
        for (number, file) in files.into_iter().enumerate().filter(|(at, _)| touched.contains(at)) {
            let letters = self.parts.letters.read(&file).await?;
            let (replaces, weight) =
                (letters.iter().collect(), letters.iter().map(Letter::weight).sum());
            let (mut kept, mut superseded) = (Vec::new(), Tally::default());
            for (line, letter) in letters.into_iter().enumerate() {
                match outdated.contains(&(number, line)) {
                    true => superseded.table(&letter.table).superseded += 1,
                    false => kept.push(letter),
                }
            }
            self.make_room().await?;
            self.out.emit(Input::Letters(kept), 0).await;
            let flight =
                Flight { retires: vec![file.name], replaces, superseded, ..Flight::default() };
            self.close_epoch(flight, weight, Signal::default()).await;
        }
        self.drain().await
    }

    /// Adds each letter that holds a keyed change to `known`, and to `open` for each of its keys that
    /// has no newer version in the target.
    async fn look_up(
        &mut self,
        file: usize,
        letters: Vec<Letter>,
        known: &mut HashSet<Line>,
        open: &mut Open,
    ) -> Result<(), Fault> {
        let (mut reader, mut by_shape) = (flat::Reader::default(), HashMap::<_, Vec<_>>::new());
        // The newer version of such a letter's key may be that of the other row.
        let mut sharing = HashSet::new();
        for (line, letter) in letters.into_iter().enumerate() {
            if matches!(letter.refusal.reason, Reason::KeysMeet | Reason::KeyWaits) {
                sharing.insert((file, line));
            }
            let Ok((shape, change)) = letter.reopen(&mut reader) else { continue };
            if change.version.kind() == VersionKind::Log {
                by_shape.entry(shape).or_default().push(((file, line), change));
            }
        }
        let target = self.parts.sink.view(self.retries.rows.clone());
        for (shape, changes) in by_shape {
            let key = shape.positions(&shape.primary_key).filter(|key| !key.is_empty());
            let Some(key) = key else { continue };
            known.extend(changes.iter().map(|(line, _)| *line));
            let mentions =
                changes.into_iter().flat_map(|(line, it)| mentions(line, &shape, &key, it));
            let mentions: Vec<_> = mentions.collect();
            let rows = mentions.iter().map(|mention| mention.row.clone()).collect();
            let keeps_rows = self.changes_unlogged(&shape);
            for (mut mention, newest) in
                mentions.into_iter().zip(target.newest(&shape, rows).await?)
            {
                if matches!(&newest, Newest::Version(held) if held.compare(&mention.version).is_gt())
                    && !sharing.contains(&mention.line)
                {
                    continue;
                }
                let name =
                    (shape.shard.clone(), shape.table.clone(), mention.row.view().pick(&key));
                if !keeps_rows || matches!(mention.step, Step::MovedIn | Step::MovedOut) {
                    let values = mention.row.iter().enumerate();
                    let only_key =
                        |(at, value)| if key.contains(&at) { value } else { Value::Null };
                    mention.row = Row::of(values.map(only_key));
                }
                open.entry(name).or_insert((newest, Vec::new())).1.push(mention);
            }
        }
        Ok(())
    }
}

fn mentions(line: Line, shape: &Arc<Shape>, key: &[usize], change: Change) -> Vec<Mention> {
    let Change { op, version, row, before, .. } = change;
    let moved_from = before.filter(|before| before.view().pick(key) != row.view().pick(key));
    let step = match op {
        Op::Delete => Step::Deleted,
        Op::Update if moved_from.is_some() => Step::MovedIn,
        Op::Update => Step::Updated,
        Op::Insert => Step::Inserted,
    };
    let mention =
        |(step, row)| Mention { line, shape: shape.clone(), version: version.clone(), step, row };
    let moved_out = moved_from.map(|row| (Step::MovedOut, row));
    moved_out.into_iter().chain([(step, row)]).map(mention).collect()
}
