//! A server that the benchmark started, and what Linux says it used.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

use crate::site::Site;

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// `USER_HZ`, the unit of the times in /proc.
const TICKS_PER_SECOND: f64 = 100.0;

/// Killed when dropped.
pub struct Server {
    command: Command,
    child: Child,
    log: PathBuf,
}

impl Server {
    /// What it prints goes to `NAME.log`.
    pub fn start(site: &Site, name: &str, mut command: Command) -> Result<Self> {
        let log = site.path(&format!("{name}.log"));
        let output = File::create(&log)?;
        command.env_remove("GLIBC_TUNABLES");
        let child = command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).spawn();
        let child = child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self { command, child, log })
    }

    pub fn kill(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }

    pub fn start_again(&mut self) -> Result<()> {
        self.child = self.command.spawn()?;
        Ok(())
    }

    /// Tries `connect` until the server is ready for it.
    pub async fn ready<T>(&mut self, mut connect: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            match connect().await {
                Ok(connected) => return Ok(connected),
                Err(error) if self.child.try_wait()?.is_some() || start.elapsed() > START_TIMEOUT => {
                    bail!("the server is not ready: {error:#}\n{}", fs::read_to_string(&self.log)?)
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    }

    /// Waits until it has printed `words` that many times.
    pub async fn logged(&mut self, words: &str, times: usize) -> Result<()> {
        let log = self.log.clone();
        self.ready(async || {
            ensure!(fs::read_to_string(&log)?.matches(words).count() >= times, "it has not logged {words:?}");
            Ok(())
        })
        .await
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        cpu_seconds(self.child.id())
    }

    pub fn resident_mib(&self) -> Result<f64> {
        self.memory("VmRSS")
    }

    pub fn peak_mib(&self) -> Result<f64> {
        self.memory("VmHWM")
    }

    fn memory(&self, name: &str) -> Result<f64> {
        let kibibytes = field(&format!("/proc/{}/status", self.child.id()), name)?;
        Ok(kibibytes.trim_end_matches(" kB").parse::<f64>()? / 1024.0)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Without the caller's settings, which would point it at a real switch or change its defaults.
pub fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("TURNOUT_") || name.starts_with("EDRI_")) {
            command.env_remove(name);
        }
    }
    command
}

pub fn free_address() -> Result<SocketAddr> {
    free_addresses().map(|[address]| address)
}

/// All are held until the last is found, so no two are the same.
pub fn free_addresses<const N: usize>() -> Result<[SocketAddr; N]> {
    let (mut addresses, mut held) = ([SocketAddr::from((Ipv4Addr::LOCALHOST, 0)); N], Vec::new());
    for address in &mut addresses {
        *address = held.push_mut(TcpListener::bind(*address)?).local_addr()?;
    }
    Ok(addresses)
}

async fn run_to_end(program: &Path, arguments: &[&str]) -> Result<Output> {
    let (mut command, program) = (tokio::process::Command::from(command(program)), program.display());
    let output = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await;
    output.with_context(|| format!("cannot run {program}: install it, or give its path"))
}

/// What a program prints, if it succeeds.
pub async fn output(program: &Path, arguments: &[&str]) -> Result<String> {
    let Output { status, stdout, stderr } = run_to_end(program, arguments).await?;
    ensure!(status.success(), "{} failed: {}", program.display(), String::from_utf8_lossy(&stderr));
    Ok(String::from_utf8(stdout)?)
}

/// The first words that a program prints, whatever its status: Mosquitto tells its version only as it fails.
pub async fn version(program: &Path, arguments: &[&str]) -> Result<String> {
    let Output { stdout, stderr, .. } = run_to_end(program, arguments).await?;
    ensure!(
        !stdout.is_empty(),
        "{} told no version: {}",
        program.display(),
        String::from_utf8_lossy(&stderr)
    );
    Ok(String::from_utf8_lossy(&stdout).split_whitespace().take(3).collect::<Vec<_>>().join(" "))
}

pub fn machine() -> Result<String> {
    let processor =
        field("/proc/cpuinfo", "model name").unwrap_or_else(|_| std::env::consts::ARCH.to_owned());
    Ok(format!("{} cores of {processor}", std::thread::available_parallelism()?))
}

/// User and system time, over all threads.
pub fn cpu_seconds(process: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let (_, after_name) = stat.rsplit_once(") ").context("unknown format in /proc")?;
    let ticks: Result<f64, _> = after_name.split(' ').skip(11).take(2).map(str::parse::<f64>).sum();
    Ok(ticks? / TICKS_PER_SECOND)
}

fn field(path: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(path)?;
    let found = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name);
    Ok(found.with_context(|| format!("{path} has no {name}"))?.1.trim().to_owned())
}
