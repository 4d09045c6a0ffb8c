//! Sends letter files through the dataflow again. An epoch takes a file whole and retires it, so
//! at any checkpoint each letter is in exactly one live file.

mod outdated;

use super::Coordinator;
use super::epochs::Flight;
use crate::dead_letter::{Filter, Letter, LetterFile};
use crate::format::flat;
use crate::model::{Fault, Op, Shape, Tag};
use crate::run::checkpoint::Standing;
use crate::run::messages::Input;
use crate::run::read::Task;
use crate::sink::guarded::repair::Signal;
use crate::source::{Feedback, LapseKind};

/// So that all workers share a file.
const LETTERS_A_TASK: usize = 500;

/// What happens to the letters that a filter chooses. Retry letters that it does not are replayed,
/// and the others stay as they are.
#[derive(Clone, Copy, PartialEq)]
pub enum Treatment {
    Replay,
    Discard,
}

impl Coordinator {
    /// Removes the files that the checkpoint does not cover, tries the waiting changes again, and
    /// takes over the letters of Google's template and of a lost checkpoint.
    pub(super) async fn take_up_letters(&mut self) -> Result<(), Fault> {
        let mut files = Vec::new();
        let folder = &self.parts.letters;
        let listed = futures::future::try_join_all(Tag::ALL.map(|tag| folder.list(tag))).await?;
        for file in listed.into_iter().flatten() {
            match (self.checkpoint.head.standing(&file), file.tag) {
                (Standing::Void, _) => self.checkpoint.head.retired.push(file.name),
                (Standing::Live | Standing::Orphan, Tag::Retry)
                | (Standing::Orphan, Tag::Severe)
                | (Standing::Template, _) => files.push(file),
                _ => {}
            }
        }
        self.remove_retired().await?;
        self.reopen(files, &Filter::default(), Treatment::Replay, Signal::default()).await
    }

    /// Replays or discards the existing letters that `filter` chooses, and waits for the result.
    pub(super) async fn treat(
        &mut self,
        filter: &Filter,
        treatment: Treatment,
    ) -> Result<(), Fault> {
        self.send_signal(Signal { spill: filter.tags.contains(&Tag::Retry), ..Signal::default() })
            .await;
        self.drain().await?;
        self.finish_save().await?;
        let mut files: Vec<LetterFile> = Vec::new();
        for &tag in &filter.tags {
            if tag == Tag::Retry {
                files.extend(self.spilled.drain(..).map(|filed| filed.file));
            }
            let is_wanted = |file: &LetterFile| match self.checkpoint.head.standing(file) {
                Standing::Live => tag != Tag::Retry,
                Standing::Template | Standing::Orphan => true,
                Standing::Void | Standing::Foreign => false,
            };
            files.extend(self.parts.letters.list(tag).await?.into_iter().filter(is_wanted));
        }
        self.reloads.ask();
        self.reopen(files, filter, treatment, Signal::default()).await?;
        if treatment == Treatment::Discard && *filter == Filter::of(&filter.tags) {
            self.drain().await?;
            let missing = self.checkpoint.head.tally.discard_all(&filter.tags);
            if missing > 0 {
                tracing::warn!(
                    "the files of {missing} letters were removed by hand; they now count as skipped"
                );
            }
        }
        self.send_signal(Signal { thorough: true, ..Signal::default() }).await;
        self.drain().await?;
        self.join_tied_tables().await.map(drop)
    }

    pub(super) async fn reopen(
        &mut self,
        files: Vec<LetterFile>,
        filter: &Filter,
        treatment: Treatment,
        signal: Signal,
    ) -> Result<(), Fault> {
        // A shard with live letters of the other tags is not consistent anyway.
        let is_old = |it: &LetterFile| {
            it.tag == Tag::Skipped || self.checkpoint.head.standing(it) != Standing::Live
        };
        if treatment == Treatment::Replay && files.iter().any(is_old) {
            self.lapse_all(LapseKind::Replay.because("letters are replayed")).await?;
        }
        let (mut flight, mut weight) = (Flight::default(), 0);
        for file in files {
            let letters = self.parts.letters.read(&file).await?;
            let is_live = self.checkpoint.head.standing(&file) == Standing::Live;
            if is_live
                && file.tag != Tag::Retry
                && !letters.iter().any(|letter| filter.matches(letter))
            {
                continue;
            }
            if flight.retires.is_empty() {
                self.make_room().await?;
            }
            let tally = letters.iter().collect();
            flight.replaces.add(&tally);
            if !is_live {
                flight.adopts.add(&tally);
            }
            flight.retires.push(file.name);
            weight += letters.iter().map(Letter::weight).sum::<usize>();
            self.send_letters(letters, filter, treatment).await?;
            if weight >= self.read_ahead.epoch {
                self.close_epoch(
                    std::mem::take(&mut flight),
                    std::mem::take(&mut weight),
                    signal.clone(),
                )
                .await;
            }
        }
        if !flight.retires.is_empty() {
            self.close_epoch(flight, weight, signal).await;
        }
        Ok(())
    }

    fn changes_unlogged(&self, table: &Shape) -> bool {
        self.feed.as_ref().is_some_and(|feed| feed.source.changes_unlogged(table))
    }

    /// A cascade is traced through the target and the changes in memory, so it misses a row that
    /// only a letter held. The source is asked for each such row.
    fn reread_replayed(&mut self, letters: &[Letter]) -> Result<(), Fault> {
        let Some(feed) = self.feed.as_mut().filter(|_| self.parts.is_ordered) else {
            return Ok(());
        };
        let mut reader = flat::Reader::default();
        let changes = letters.iter().filter_map(|letter| letter.clone().reopen(&mut reader).ok());
        let rows = changes.filter(|(shape, change)| {
            change.op != Op::Delete && feed.source.changes_unlogged(shape)
        });
        let rows = rows.map(|(shape, change)| (shape, change.row)).collect();
        feed.feedback(Feedback::Reread(rows))
    }

    async fn send_letters(
        &mut self,
        letters: Vec<Letter>,
        filter: &Filter,
        treatment: Treatment,
    ) -> Result<(), Fault> {
        let (mut replayed, mut filed) = (Vec::new(), Vec::new());
        for letter in letters {
            match (filter.matches(&letter), treatment) {
                (true, Treatment::Discard) => filed.push(letter.discarded()),
                (false, _) if letter.tag != Tag::Retry => filed.push(letter),
                _ => replayed.push(letter),
            }
        }
        self.reread_replayed(&replayed)?;
        self.reread_skipped(&replayed).await?;
        self.out.emit(Input::Letters(filed), 0).await;
        let mut replayed = replayed.into_iter().peekable();
        while replayed.peek().is_some() {
            self.assign(Task::Replay(replayed.by_ref().take(LETTERS_A_TASK).collect())).await;
        }
        Ok(())
    }
}
