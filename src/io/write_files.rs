//! Writing text, JSON Lines and Avro.

use std::sync::{Arc, OnceLock};

use apache_avro::{Schema, Writer};
use serde::Serialize;

use super::destination::Destination;
use super::parts::{self, NoOldParts, Parts};
use crate::beam::{
    AsyncDoFn, AsyncParDo, BoxError, BoxFuture, DoFn, Element, Epoch, InBatches, Map, Output,
    PCollection, PTransform, ParDo, Publish, Read, WorkerContext,
};
use crate::store::Store;

const FILE_BYTES: usize = 16 << 20;

/// Writes each element as a line, and gives the location of each file.
///
/// Each worker writes its elements of one time to `part-TIME-WORKER-N.txt` in a folder or under
/// `gs://bucket/prefix`, about 16 MiB to a file. A file appears whole, before its time finishes. A
/// run that succeeds has written each element once; one that fails leaves some files. A folder that
/// has parts already is refused, so runs never mix.
///
/// With checkpoints, each element is written exactly once across all runs. A file waits in
/// `.staged/` and appears, with `-gGENERATION` at the end of its name, once a checkpoint covers it;
/// its location is given before that. The folder then belongs to this step of this state. In a
/// cluster, process 0 must see the folder that all write to.
///
/// ```
/// # use spanferry::{beam::*, job::io::*};
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path().to_str().unwrap();
/// let files = TestPipeline::on_workers(1).run(|pipeline| {
///     pipeline.apply("lines", Create::of(["one", "two"])).apply("write", WriteText::to(folder))
/// })?;
/// assert_eq!(std::fs::read_to_string(&files[0])?, "one\ntwo\n");
/// # Ok::<(), BoxError>(())
/// ```
pub struct WriteText(String);

impl WriteText {
    /// A transform that writes to `folder`.
    pub fn to(folder: &str) -> Self {
        Self(folder.to_owned())
    }
}

impl<T: Element + Sync + AsRef<str>> PTransform<PCollection<T>> for WriteText {
    type Output = PCollection<String>;

    fn expand(self, input: PCollection<T>) -> PCollection<String> {
        write(input, self.0, "txt", Vec::new(), |lines: &[T]| {
            Ok(lines.iter().flat_map(|line| [line.as_ref(), "\n"]).collect::<String>().into_bytes())
        })
    }
}

/// Writes each element as a line of JSON, to `.jsonl` files. Otherwise it is like [`WriteText`].
///
/// ```
/// # use spanferry::{beam::*, job::io::*};
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path().to_str().unwrap();
/// let files = TestPipeline::on_workers(1).run(|pipeline| {
///     pipeline.apply("pairs", Create::of([(1, true)])).apply("write", WriteJsonLines::to(folder))
/// })?;
/// assert_eq!(std::fs::read_to_string(&files[0])?, "[1,true]\n");
/// # Ok::<(), BoxError>(())
/// ```
pub struct WriteJsonLines(String);

impl WriteJsonLines {
    /// A transform that writes to `folder`.
    pub fn to(folder: &str) -> Self {
        Self(folder.to_owned())
    }
}

impl<T: Element + Sync + Serialize> PTransform<PCollection<T>> for WriteJsonLines {
    type Output = PCollection<String>;

    fn expand(self, input: PCollection<T>) -> PCollection<String> {
        write(input, self.0, "jsonl", Vec::new(), |elements: &[T]| {
            let mut lines = Vec::new();
            for element in elements {
                serde_json::to_writer(&mut lines, element)?;
                lines.push(b'\n');
            }
            Ok(lines)
        })
    }
}

/// Writes Avro container files. An element that does not fit the schema ends the run. Otherwise it
/// is like [`WriteText`].
///
/// ```
/// # use spanferry::{beam::*, job::io::*};
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path().to_str().unwrap();
/// TestPipeline::on_workers(1).run(|pipeline| {
///     pipeline.apply("numbers", Create::of([1_i64, 2])).apply("write", WriteAvro::to(folder, r#""long""#))
/// })?;
/// TestPipeline::assert_elements([1, 2], |pipeline| pipeline.apply("read", ReadAvro::<i64>::from(folder)).elements);
/// # Ok::<(), BoxError>(())
/// ```
pub struct WriteAvro {
    folder: String,
    schema: String,
}

impl WriteAvro {
    /// A transform that writes to `folder`, with the schema that this JSON describes.
    pub fn to(folder: &str, schema: &str) -> Self {
        Self { folder: folder.to_owned(), schema: schema.to_owned() }
    }
}

impl<T: Element + Sync + Serialize> PTransform<PCollection<T>> for WriteAvro {
    type Output = PCollection<String>;

    fn expand(self, input: PCollection<T>) -> PCollection<String> {
        let prepared = Schema::parse_str(&self.schema).and_then(|schema| {
            let header = Writer::new(&schema, Vec::new())?.into_inner()?;
            Ok((schema, header))
        });
        let (schema, header) = prepared.unwrap_or_else(|error| {
            input.pipeline().reject(format_args!("its Avro schema is wrong: {error}"));
            (Schema::Null, Vec::new())
        });
        let marker = header.last_chunk().copied().unwrap_or_default();
        write(input, self.folder, "avro", header, move |elements: &[T]| {
            let mut blocks = Writer::append_to(&schema, Vec::new(), marker)?;
            elements.iter().try_for_each(|element| blocks.append_ser(element).map(drop))?;
            Ok(blocks.into_inner()?)
        })
    }
}

/// A file is `header`, then what `encode` made of some bundles.
fn write<T: Element + Sync>(
    input: PCollection<T>,
    folder: String,
    extension: &'static str,
    header: Vec<u8>,
    encode: impl Fn(&[T]) -> Result<Vec<u8>, BoxError> + Send + Sync + 'static,
) -> PCollection<String> {
    let folder = Arc::new(Destination::new(folder));
    let pipeline = input.pipeline().clone();
    // As a side input, the check ends before anything is written.
    let checked = Read::from(NoOldParts(folder.clone())).expand(pipeline);
    let encoding = Encode { encode: Arc::new(encode), bundle: Vec::new() };
    let encoded = ParDo::new(encoding).side_input(&checked, |_, _| {}).expand(input);
    let files = InBatches::of(FILE_BYTES, Vec::len).expand(encoded);
    let written = write_batches(files, folder.clone(), move |store, mut part, origin| {
        let Origin { worker, number, generation } = origin;
        let name = parts::name(part.time, worker, number, generation, extension);
        part.elements.insert(0, header.clone());
        Box::pin(async move {
            parts::write(&store, &name, generation.is_some(), part.elements.concat().into())
                .await?;
            Ok(Output::from_iter([(store.location(&name), name)]))
        })
    });
    let names = Map::new(|(_, name): (String, String)| name).expand(written.clone());
    Publish(Arc::new(Parts { folder, extension })).expand(names);
    Map::new(|(location, _): (String, String)| location).expand(written)
}

type Encoder<T> = dyn Fn(&[T]) -> Result<Vec<u8>, BoxError> + Send + Sync;

#[derive(Clone)]
struct Encode<T> {
    encode: Arc<Encoder<T>>,
    bundle: Vec<T>,
}

impl<T: Element + Sync> DoFn for Encode<T> {
    type Input = T;
    type Outputs = Output<Vec<u8>>;

    fn process(&mut self, element: T, _: &mut Self::Outputs) -> Result<(), BoxError> {
        self.bundle.push(element);
        Ok(())
    }

    fn finish_bundle(&mut self, out: &mut Self::Outputs) -> Result<(), BoxError> {
        out.emit((self.encode)(&self.bundle)?);
        self.bundle.clear();
        Ok(())
    }
}

/// A write in progress, which gives an `F` for each of its files.
type Writing<F> = BoxFuture<'static, Result<Output<F>, BoxError>>;

/// What makes the name of a batch's file unique.
pub(super) struct Origin {
    pub worker: usize,
    /// Among that worker's batches.
    pub number: u64,
    /// None without checkpoints.
    pub generation: Option<u64>,
}

/// Calls `write` with the opened folder and each batch.
pub(super) fn write_batches<T: Element, F: Element>(
    batches: PCollection<Epoch<T>>,
    folder: Arc<Destination>,
    write: impl Fn(Store, Epoch<T>, Origin) -> Writing<F> + Send + Sync + 'static,
) -> PCollection<F> {
    let write = Arc::new(write);
    AsyncParDo::new(WriteBatches {
        folder,
        write,
        worker: 0,
        written: 0,
        generation: Arc::default(),
    })
    .expand(batches)
}

#[derive(Clone)]
struct WriteBatches<T, F> {
    folder: Arc<Destination>,
    write: Arc<dyn Fn(Store, Epoch<T>, Origin) -> Writing<F> + Send + Sync>,
    worker: usize,
    written: u64,
    generation: Arc<OnceLock<u64>>,
}

impl<T: Element, F: Element> AsyncDoFn for WriteBatches<T, F> {
    type Input = Epoch<T>;
    type Outputs = Output<F>;

    fn setup(&mut self, worker: &WorkerContext) -> Result<(), BoxError> {
        (self.worker, self.generation) = (worker.index(), worker.generation());
        Ok(())
    }

    fn concurrency(&self) -> usize {
        4
    }

    fn process(&mut self, batch: Epoch<T>) -> Writing<F> {
        let Self { folder, write, worker, written, generation } = self.clone();
        self.written += 1;
        Box::pin(async move {
            let store = folder.store().await?.clone();
            write(
                store,
                batch,
                Origin { worker, number: written, generation: generation.get().copied() },
            )
            .await
        })
    }
}
