//! Those who have work to do before a new config is in force, such as subscribing at a broker.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering},
};

use foldhash::HashMap;
use tokio::sync::watch;
use turnout_model::Config;

/// The config that each has last caught up with.
type Progress = watch::Sender<HashMap<u64, Weak<Config>>>;

#[derive(Default)]
pub struct Followers {
    progress: Progress,
    next_id: AtomicU64,
}

/// It is waited for until it is dropped.
pub struct Follower {
    progress: Progress,
    id: u64,
}

impl Followers {
    /// It starts out behind.
    pub fn join(&self) -> Follower {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.progress.send_modify(|all| drop(all.insert(id, Weak::new())));
        Follower { progress: self.progress.clone(), id }
    }

    pub async fn all_caught_up_with(&self, config: &Arc<Config>) {
        let is_there = |reached: &Weak<Config>| reached.as_ptr() == Arc::as_ptr(config);
        let _ = self.progress.subscribe().wait_for(|all| all.values().all(is_there)).await;
    }
}

impl Follower {
    pub fn caught_up_with(&self, config: &Arc<Config>) {
        self.progress.send_modify(|all| drop(all.insert(self.id, Arc::downgrade(config))));
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.progress.send_modify(|all| drop(all.remove(&self.id)));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_config_waits_for_each_follower_to_reach_that_very_one_or_to_leave() {
        let (followers, old, new) = (Followers::default(), Arc::default(), Arc::default());
        let is_in_force = || followers.all_caught_up_with(&new).now_or_never().is_some();
        assert!(is_in_force());
        let (quick, slow) = (followers.join(), followers.join());
        quick.caught_up_with(&new);
        assert!(!is_in_force());
        slow.caught_up_with(&old);
        assert!(!is_in_force());
        drop(slow);
        assert!(is_in_force());
    }
}
