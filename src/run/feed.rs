//! Drives a source, for a job or for a user's pipeline: waits out its outages, and passes its slices
//! through the sink's [`Batching`].

use crate::model::{ErrorClass, Fault};
use crate::retry::Backoff;
use crate::sink::Batching;
use crate::source::{Feedback, Slice, Source};

pub struct Feed {
    pub source: Box<dyn Source>,
    batching: Option<Box<dyn Batching>>,
    backoff: Backoff,
}

impl Feed {
    pub fn new(source: Box<dyn Source>, batching: Option<Box<dyn Batching>>) -> Self {
        Self { source, batching, backoff: Backoff::default() }
    }

    /// The next epoch's input. After an outage of the source it is `Err`, to be given to
    /// [`Feed::wait_out`].
    pub async fn next(&mut self, weight: usize) -> Result<Slice, Fault> {
        let mut slice = self.source.next(weight).await?;
        if let Some(batching) = &mut self.batching {
            slice = batching.regroup(slice, weight).await?;
            self.pass_on_feedback()?;
        }
        self.backoff.reset();
        Ok(slice)
    }

    /// Pauses after an outage, and gives any other error back. It is cancel-safe.
    pub async fn wait_out(&mut self, fault: Fault) -> Result<(), Fault> {
        if fault.class() != ErrorClass::Unavailable {
            return Err(fault);
        }
        self.backoff.wait_out(&fault).await;
        Ok(())
    }

    pub fn feedback(&mut self, feedback: Feedback) -> Result<(), Fault> {
        match (&mut self.batching, feedback) {
            (Some(batching), Feedback::Finished(notes)) => batching.finished(notes),
            (_, feedback) => self.source.feedback(feedback)?,
        }
        self.pass_on_feedback()
    }

    fn pass_on_feedback(&mut self) -> Result<(), Fault> {
        while let Some(feedback) = self.batching.as_mut().and_then(|it| it.feedback()) {
            self.source.feedback(feedback)?;
        }
        Ok(())
    }

    /// Whether a checkpoint may be saved now.
    pub fn at_boundary(&self) -> bool {
        self.source.at_boundary() && self.batching.as_ref().is_none_or(|it| it.at_boundary())
    }

    /// The position for a checkpoint.
    pub async fn position(&mut self) -> Result<serde_json::Value, Fault> {
        if let Some(batching) = &mut self.batching {
            batching.before_save(&self.source.progress());
        }
        loop {
            match self.source.position().await {
                Err(fault) => self.wait_out(fault).await?,
                position => return position,
            }
        }
    }

    /// That position is durable. What an outage leaves undone here is done after the next one.
    pub async fn saved(&mut self) -> Result<(), Fault> {
        let mut result = self.source.saved().await;
        if let (Ok(()), Some(batching)) = (&result, &mut self.batching) {
            result = batching.saved().await;
        }
        match result {
            Err(fault) if fault.class() == ErrorClass::Unavailable => tracing::warn!("{fault}"),
            result => result?,
        }
        Ok(())
    }
}
