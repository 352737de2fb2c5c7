use std::{collections::HashSet, fmt};

use serde::{Deserialize, Serialize};

use crate::{
    Kind, Resource,
    resources::mistake::{Mistake, check_name},
};

pub(super) const NO_CLIENT: &str = "no SwitchSecret";

/// What is wrong with one resource, and how to fix it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub kind: Kind,
    pub name: String,
    pub message: String,
}

impl Problem {
    /// Whether it warns that no SwitchSecret serves a Route's address. Development mode serves them all.
    pub fn is_about_clients(&self) -> bool {
        self.kind == Kind::Route && self.message.contains(NO_CLIENT)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", self.kind, self.name.escape_debug(), self.message)
    }
}

#[derive(Debug, Default)]
pub(super) struct Findings {
    pub problems: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

impl Findings {
    pub fn problem(&mut self, kind: Kind, name: &str, message: impl ToString) {
        self.problems.push(Problem { kind, name: name.to_owned(), message: message.to_string() });
    }

    pub fn warn(&mut self, kind: Kind, name: &str, message: impl ToString) {
        self.warnings.push(Problem { kind, name: name.to_owned(), message: message.to_string() });
    }

    /// The spec and what `check` made of it, or else a problem.
    pub fn validate<'r, S, T>(
        &mut self,
        kind: Kind,
        resource: &'r Resource<S>,
        check: impl FnOnce(&S) -> Result<T, Mistake>,
    ) -> Option<(&'r S, T)> {
        let checked = resource.spec.as_ref().map_err(String::clone).and_then(|spec| {
            let checked = check_name("metadata.name", &resource.name).and_then(|()| check(spec));
            Ok((spec, checked.map_err(|mistake| mistake.to_string())?))
        });
        checked.map_err(|message| self.problem(kind, &resource.name, message)).ok()
    }

    /// The first resource of each name.
    pub fn distinct<'r, S>(&mut self, kind: Kind, resources: &'r [Resource<S>]) -> Vec<&'r Resource<S>> {
        let mut names = HashSet::new();
        let (first, repeats): (Vec<_>, _) =
            resources.iter().partition(|resource| names.insert(&resource.name));
        for repeat in repeats {
            self.problem(kind, &repeat.name, "metadata.name: another has this name");
        }
        first
    }
}
