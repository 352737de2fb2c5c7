//! `turnout backup`.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tempfile::TempPath;
use tokio::signal::unix::{SignalKind, signal};

use super::Common;
use crate::{cli::output, store};

#[derive(clap::Args)]
pub struct Options {
    /// A new file; - is standard output. It holds the messages themselves, so guard it like the queue
    file: PathBuf,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Written {
    file: String,
    bytes: u64,
}

impl Options {
    pub async fn run(self) -> Result<()> {
        let data_dir = self.common.data_dir.path()?;
        let queue = data_dir.join(store::DATABASE);
        let size = queue.metadata().with_context(|| {
            format!("cannot find a queue in {}: pass the switch's --data-dir", data_dir.display())
        })?;
        if self.file.as_os_str() == "-" {
            ensure!(!self.common.json, "--json needs a file, since the backup takes standard output");
            return stream(&data_dir, size.len()).await;
        }
        let name = self.file.display().to_string();
        ensure!(self.file.symlink_metadata().is_err(), "{name} already exists: name a new file");
        let save = async {
            let path = std::path::absolute(&self.file)?;
            let directory = path.parent().context("it is not a file's name")?;
            let copy = copy_into(&data_dir, directory).await?;
            copy.persist_noclobber(&path)?;
            File::open(directory)?.sync_all()?;
            anyhow::Ok(path.metadata()?.len())
        };
        let bytes = save.await.with_context(|| format!("cannot back up to {name}"))?;
        self.common.report(&Written { file: name, bytes }, |Written { file, bytes }| {
            output::escape(&format!("Wrote {} to {file}.", HumanBytes(*bytes)))
        })
    }
}

/// SQLite copies only into a file, and in a pod only the data directory can take one.
async fn stream(data_dir: &Path, size: u64) -> Result<()> {
    ensure!(
        !io::stdout().is_terminal(),
        "a backup is binary: redirect it to a file, and use no -t with kubectl"
    );
    let volume = rustix::fs::statvfs(data_dir)?;
    let free = volume.f_bavail.saturating_mul(volume.f_frsize);
    ensure!(
        free / 2 >= size,
        "the copy passes through {}, whose {} of free space is under twice the queue's {}: name a file on \
         another volume",
        data_dir.display(),
        HumanBytes(free),
        HumanBytes(size)
    );
    // Once open it needs no name, and so leaves nothing behind however this ends.
    let mut copy = File::open(copy_into(data_dir, data_dir).await?)?;
    let writing = tokio::task::spawn_blocking(move || {
        let mut stdout = io::stdout().lock();
        io::copy(&mut copy, &mut stdout).and_then(|_| stdout.flush())
    });
    tokio::select! {
        written = writing => written?.context("the backup was not written out in full"),
        interruption = interrupted() => interruption,
    }
}

/// Under a temporary name, so that half a backup is never taken for a whole one.
async fn copy_into(data_dir: &Path, directory: &Path) -> Result<TempPath> {
    let copy = tempfile::Builder::new().prefix(".backup-").tempfile_in(directory)?.into_temp_path();
    let (from, to) = (data_dir.to_owned(), copy.to_path_buf());
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{spinner} copied {bytes}")?)
        .with_finish(ProgressFinish::AndClear);
    let show_progress = async {
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            bar.set_position(copy.metadata().map_or(0, |file| file.len()));
        }
    };
    tokio::select! {
        copied = tokio::task::spawn_blocking(move || store::backup(&from, &to)) => copied??,
        interruption = interrupted() => interruption?,
        () = show_progress => {}
    }
    Ok(copy)
}

async fn interrupted() -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    bail!("interrupted")
}
