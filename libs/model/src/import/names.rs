use std::collections::{HashMap, HashSet};

use crate::address::is_label;

/// Gives RelayFabric's free-form names distinct names that Kubernetes accepts.
pub(super) struct Names {
    max_length: usize,
    /// Names that are fine as they are, and so are never given to another.
    fitting: HashSet<String>,
    given: HashSet<String>,
    /// The last suffix used, by stem.
    suffixes: HashMap<String, u32>,
}

impl Names {
    pub fn new<'a>(
        originals: impl Iterator<Item = &'a String>,
        reserved: &[&str],
        max_length: usize,
    ) -> Self {
        let fitting = originals.filter(|name| is_label(name) && name.len() <= max_length).cloned().collect();
        let given = reserved.iter().map(|name| name.to_string()).collect();
        Self { max_length, fitting, given, suffixes: HashMap::new() }
    }

    pub fn give(&mut self, original: &str) -> String {
        if self.fitting.contains(original) && self.given.insert(original.to_owned()) {
            return original.to_owned();
        }
        let words = original.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let mut stem = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
        stem.truncate(self.max_length - "-1000000".len());
        let stem = Some(stem.trim_end_matches('-')).filter(|stem| !stem.is_empty()).unwrap_or("imported");
        let suffix = self.suffixes.entry(stem.to_owned()).or_default();
        loop {
            *suffix += 1;
            let name = if *suffix == 1 { stem.to_owned() } else { format!("{stem}-{suffix}") };
            if !self.fitting.contains(&name) && self.given.insert(name.clone()) {
                return name;
            }
        }
    }
}
