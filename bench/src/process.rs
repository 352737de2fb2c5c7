//! A server that the benchmark started, and what Linux says it used.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use turnout_workload::{Consumer, Publisher, Report, Work};

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// `USER_HZ`, the unit of the times in /proc.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Debug, Clone, Serialize)]
pub struct Sample {
    #[serde(flatten)]
    pub report: Report,
    pub server_cpu_seconds: f64,
    pub client_cpu_seconds: f64,
    pub server_peak_bytes: u64,
}

/// Killed when dropped.
pub struct Server {
    child: Child,
    log: PathBuf,
}

impl Server {
    pub fn start(command: &mut Command, directory: &Path) -> Result<Self> {
        let log = directory.join("server.log");
        let output = File::create(&log)?;
        let child = command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).spawn();
        Ok(Self {
            child: child.with_context(|| format!("cannot run {}", command.get_program().display()))?,
            log,
        })
    }

    /// Tries `connect` until the server is ready for it.
    pub async fn ready<T>(&mut self, connect: impl AsyncFn() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            match connect().await {
                Ok(connected) => return Ok(connected),
                Err(error) if self.child.try_wait()?.is_some() || start.elapsed() > START_TIMEOUT => {
                    bail!("the server did not start: {error:#}\n{}", fs::read_to_string(&self.log)?)
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }

    pub async fn measure(
        self,
        work: Work,
        publisher: impl Publisher,
        consumer: impl Consumer,
    ) -> Result<Sample> {
        let (server, client) = (self.child.id(), std::process::id());
        let (server_before, client_before) = (cpu_seconds(server)?, cpu_seconds(client)?);
        let report = turnout_workload::run(work, publisher, consumer, |_| {}).await?;
        let peak = field(&format!("/proc/{server}/status"), "VmHWM")?;
        Ok(Sample {
            report,
            server_cpu_seconds: cpu_seconds(server)? - server_before,
            client_cpu_seconds: cpu_seconds(client)? - client_before,
            server_peak_bytes: peak.trim_end_matches(" kB").parse::<u64>()? * 1024,
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

/// The first words that a program prints for `--version`.
pub fn version(program: &Path) -> Result<String> {
    let output = Command::new(program).arg("--version").output();
    let output =
        output.with_context(|| format!("cannot run {}: install it, or give its path", program.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text.split_whitespace().take(3).collect::<Vec<_>>().join(" "))
}

pub fn machine() -> Result<String> {
    let processor =
        field("/proc/cpuinfo", "model name").unwrap_or_else(|_| std::env::consts::ARCH.to_owned());
    Ok(format!("{} cores of {processor}", std::thread::available_parallelism()?))
}

/// User and system time, over all threads.
fn cpu_seconds(process: u32) -> Result<f64> {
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
