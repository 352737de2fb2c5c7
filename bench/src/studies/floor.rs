//! The least that a durable acknowledgement can cost: a loopback round trip with a write and an fsync in it.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    thread,
    time::Instant,
};

use anyhow::{Result, anyhow};
use turnout_workload::Work;

use crate::{
    sample::{ACK_P50, ACK_P99, MESSAGES, Sample},
    site::Site,
};

pub async fn measure(site: &Site, work: Work) -> Result<Sample> {
    let file = File::create(site.path("log"))?;
    let mut times = tokio::task::spawn_blocking(move || round_trips(file, work)).await??;
    times.sort_by(f64::total_cmp);
    let percentile = |percent: usize| times[times.len() * percent / 100];
    Ok(Sample::from([(MESSAGES, work.count.into()), (ACK_P50, percentile(50)), (ACK_P99, percentile(99))]))
}

/// In milliseconds.
fn round_trips(mut file: File, work: Work) -> Result<Vec<f64>> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let (mut client, (mut socket, _)) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
    client.set_nodelay(true).and(socket.set_nodelay(true))?;
    let server = thread::spawn(move || {
        let mut body = vec![0; work.size];
        (0..work.count).try_for_each(|_| {
            socket.read_exact(&mut body)?;
            file.write_all(&body)?;
            file.sync_all()?;
            socket.write_all(b"+")
        })
    });
    let body = vec![1; work.size];
    let times = (0..work.count).map(|_| {
        let start = Instant::now();
        client.write_all(&body)?;
        client.read_exact(&mut [0])?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    });
    let times: io::Result<_> = times.collect();
    drop(client);
    server.join().map_err(|_| anyhow!("the writing thread panicked"))??;
    Ok(times?)
}
