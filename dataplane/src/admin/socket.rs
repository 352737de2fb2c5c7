//! `DIR/admin.sock`, for the switch and for the commands that look for it.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::{
        fd::AsRawFd,
        unix::{
            fs::{DirBuilderExt, PermissionsExt},
            net::SocketAddr,
        },
    },
    path::{Path, PathBuf},
};

use anyhow::Context;
use tokio::net::UnixListener;

pub const NAME: &str = "admin.sock";
const STAGING: &str = "admin.new";

/// A path that fits a socket address, which holds only about 100 bytes. It is valid while this lives,
/// for our children too.
pub struct ShortPath {
    pub path: PathBuf,
    _directory: Option<File>,
}

impl ShortPath {
    pub fn new(path: &Path) -> io::Result<Self> {
        let is_long = SocketAddr::from_pathname(path).is_err() && cfg!(target_os = "linux");
        let Some((directory, name)) = path.parent().zip(path.file_name()).filter(|_| is_long) else {
            return Ok(Self { path: path.to_owned(), _directory: None });
        };
        let directory = File::open(directory)?;
        let path = fs::canonicalize("/proc/self")?.join(format!("fd/{}", directory.as_raw_fd())).join(name);
        Ok(Self { path, _directory: Some(directory) })
    }
}

/// Removes the socket when it is dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// The caller holds the data directory's lock, so a socket that is already there is stale.
pub fn bind(data_dir: &Path) -> anyhow::Result<(UnixListener, SocketFile)> {
    let (staging, path) = (data_dir.join(STAGING), data_dir.join(NAME));
    // A new socket's mode follows the umask, so it is made where nobody else can reach it, then moved.
    let bind = || {
        if staging.exists() {
            fs::remove_dir_all(&staging)?;
        }
        DirBuilder::new().mode(0o700).create(&staging)?;
        let hidden = ShortPath::new(&staging.join("s"))?;
        let listener = UnixListener::bind(&hidden.path)?;
        fs::set_permissions(&hidden.path, Permissions::from_mode(0o600))?;
        fs::rename(&hidden.path, &path)?;
        fs::remove_dir(&staging).map(|()| listener)
    };
    let listener = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
    tracing::info!(path = %path.display(), "admin socket open");
    Ok((listener, SocketFile(path)))
}
