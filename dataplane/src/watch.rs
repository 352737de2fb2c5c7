//! Noticing that files have changed.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use notify::{RecursiveMode, Watcher};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::Notify,
    time::timeout,
};

/// A save takes several writes, and half a file may be valid.
const QUIET: Duration = Duration::from_millis(200);
/// Something else in the same directory may never be quiet.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// It watches directories, since editors and Kubernetes replace a file rather than write to it.
pub struct FileWatch {
    _watcher: notify::RecommendedWatcher,
    touched: Arc<Notify>,
    hangup: Signal,
}

impl FileWatch {
    /// Make it before the first read, so that no change falls between the two.
    pub fn new(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let touched = Arc::new(Notify::new());
        let notifier = touched.clone();
        let mut watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            if !event.is_ok_and(|event| event.kind.is_access()) {
                notifier.notify_one();
            }
        })?;
        let mut directories = BTreeSet::new();
        for path in paths {
            let target = path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?;
            for path in [std::path::absolute(path)?, target] {
                directories
                    .extend(if path.is_dir() { Some(&*path) } else { path.parent() }.map(Path::to_owned));
            }
        }
        for directory in directories {
            let watched = watcher.watch(&directory, RecursiveMode::NonRecursive);
            watched.with_context(|| format!("cannot watch {} for changes", directory.display()))?;
        }
        Ok(Self { _watcher: watcher, touched, hangup: signal(SignalKind::hangup())? })
    }

    /// Returns when the files may have changed, or on SIGHUP. The caller compares.
    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.touched.notified() => {}
            _ = self.hangup.recv() => return,
        }
        let settle = async { while timeout(QUIET, self.touched.notified()).await.is_ok() {} };
        let _ = timeout(LONGEST_WAIT, settle).await;
    }
}
