//! Positions in the log, as global transaction ids.

use std::collections::BTreeMap;
use std::fmt;

use super::server::Flavor;
use crate::db::driver::{LiveError, LogPosition};
use crate::model::digits::push_number;

/// In a position, what stands between its GTIDs and the witness of the log that they were read in.
pub const BEFORE_WITNESS: &str = " #";

/// The transactions before a position.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gtids {
    /// MySQL: for each server's UUID and tag, sorted ranges of numbers with both ends included.
    sets: BTreeMap<(String, String), Vec<(u64, u64)>>,
    /// MariaDB: for each domain, the newest transaction's server id and number.
    domains: BTreeMap<u32, (u32, u64)>,
}

impl Gtids {
    /// The query for those that a server has logged.
    pub fn head_query(flavor: Flavor) -> &'static str {
        match flavor {
            Flavor::MySql => "SELECT @@GLOBAL.gtid_executed",
            Flavor::MariaDb => "SELECT @@GLOBAL.gtid_binlog_pos",
        }
    }

    /// Reads either server's spelling, or a position.
    pub fn parse(text: &str) -> Result<Self, LiveError> {
        let text = text.split_once(BEFORE_WITNESS).map_or(text, |(gtids, _)| gtids);
        let mut gtids = Self::default();
        let parts = text.split(',').map(str::trim).filter(|part| !part.is_empty());
        for part in parts {
            gtids.read(part).ok_or_else(|| {
                LiveError::Failed(format!("`{text}` is no position in the log of MySQL or MariaDB"))
            })?;
        }
        Ok(gtids)
    }

    fn read(&mut self, part: &str) -> Option<()> {
        let Some((uuid, ranges)) = part.split_once(':') else {
            let (domain, rest) = part.split_once('-')?;
            let (server, number) = rest.split_once('-')?;
            self.advance(domain.parse().ok()?, server.parse().ok()?, number.parse().ok()?);
            return Some(());
        };
        let mut tag = "";
        for range in ranges.split(':') {
            if range.starts_with(|letter: char| letter.is_ascii_digit()) {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                self.add(uuid, tag, first.parse().ok()?, last.parse().ok()?);
            } else {
                tag = range;
            }
        }
        Some(())
    }

    pub fn add(&mut self, uuid: &str, tag: &str, first: u64, last: u64) {
        let ranges = self.sets.entry((uuid.to_lowercase(), tag.to_lowercase())).or_default();
        ranges.insert(ranges.partition_point(|range| range.0 < first), (first, last));
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
    }

    /// Adds one transaction, which mostly follows the last of its server.
    pub fn add_next(&mut self, uuid: &str, tag: &str, number: u64) {
        let known = self.sets.iter_mut().find(|(origin, _)| origin.0 == uuid && origin.1 == tag);
        match known.and_then(|(_, ranges)| ranges.last_mut()) {
            Some((_, last)) if last.checked_add(1) == Some(number) => *last = number,
            _ => self.add(uuid, tag, number, number),
        }
    }

    /// Adds transactions that come later in the log.
    pub fn append(&mut self, later: Self) {
        for ((uuid, tag), ranges) in later.sets {
            ranges.into_iter().for_each(|(first, last)| self.add(&uuid, &tag, first, last));
        }
        self.domains.extend(later.domains);
    }

    /// All but one transaction of MySQL's.
    pub fn except(&self, uuid: &str, tag: &str, number: u64) -> Self {
        let mut others = self.clone();
        if let Some(ranges) = others.sets.get_mut(&(uuid.to_lowercase(), tag.to_lowercase())) {
            let (below, above) = (number.saturating_sub(1), number.saturating_add(1));
            let split =
                |&(first, last): &(u64, u64)| [(first, last.min(below)), (first.max(above), last)];
            *ranges = ranges.iter().flat_map(split).filter(|(first, last)| first <= last).collect();
        }
        others.sets.retain(|_, ranges| !ranges.is_empty());
        others
    }

    pub fn advance(&mut self, domain: u32, server: u32, number: u64) {
        self.domains.insert(domain, (server, number));
    }

    /// Whether the position differs from the goal only by a lower last number, and so has not reached
    /// it. A batch run asks after each transaction, and this spares it reading both.
    pub fn is_plainly_before(position: &LogPosition, goal: &LogPosition) -> bool {
        fn parts(position: &LogPosition) -> Option<(&str, u64)> {
            let (start, last) = position.shown().rsplit_once('-')?;
            Some((start, last.parse().ok()?))
        }
        parts(position)
            .zip(parts(goal))
            .is_some_and(|(own, goal)| own.0 == goal.0 && own.1 < goal.1)
    }

    pub fn includes(&self, other: &Self) -> bool {
        let has_range = |origin, &(first, last): &(u64, u64)| {
            let mut held = self.sets.get(origin).into_iter().flatten();
            held.any(|held| held.0 <= first && last <= held.1)
        };
        let has_reached = |(domain, (_, number)): (&u32, &(u32, u64))| {
            self.domains.get(domain).is_some_and(|(_, held)| held >= number)
        };
        let mut sets = other.sets.iter();
        sets.all(|(origin, ranges)| ranges.iter().all(|range| has_range(origin, range)))
            && other.domains.iter().all(has_reached)
    }

    /// Those that other servers than `uuid` first committed.
    pub fn without(&self, uuid: &str) -> Self {
        let mut others = self.clone();
        others.sets.retain(|(origin, _), _| origin != uuid);
        others
    }

    /// Whether a server of that flavor could have written them.
    pub fn suit(&self, flavor: Flavor) -> bool {
        match flavor {
            Flavor::MySql => self.domains.is_empty(),
            Flavor::MariaDb => self.sets.is_empty(),
        }
    }

    /// Writes each tag as a part of its own, a form that MySQL accepts too.
    pub fn position(&self) -> LogPosition {
        let mut text = String::with_capacity(64 * self.sets.len() + 32 * self.domains.len());
        let mut comma = "";
        for ((uuid, tag), ranges) in &self.sets {
            text.extend([std::mem::replace(&mut comma, ","), uuid]);
            if !tag.is_empty() {
                text.extend([":", tag]);
            }
            for &(first, last) in ranges {
                push_number(&mut text, ":", first);
                push_number(&mut text, "-", last);
            }
        }
        for (&domain, &(server, number)) in &self.domains {
            push_number(&mut text, std::mem::replace(&mut comma, ","), domain.into());
            push_number(&mut text, "-", server.into());
            push_number(&mut text, "-", number);
        }
        LogPosition(text)
    }
}

impl fmt::Display for Gtids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.position().0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";

    #[test]
    fn ranges_merge_and_tags_stay_apart() {
        let mut gtids =
            Gtids::parse(&format!("{UUID}:1-3:5:t:1,\n{}:9", UUID.to_uppercase())).unwrap();
        let before = gtids.clone();
        gtids.add(UUID, "", 4, 4);
        assert_eq!(gtids.to_string(), format!("{UUID}:1-5:9-9,{UUID}:t:1-1"));
        assert!(gtids.includes(&before) && !before.includes(&gtids));
        assert_eq!(Gtids::parse(&gtids.to_string()).unwrap(), gtids);
    }

    #[test]
    fn a_position_plainly_before_its_goal_lacks_some_of_it() {
        let ranges = ["1-9", "1-10", "1-9 #1 a-11", "2-9", "1-3:5-9", "9", "1-9:t:1-10"];
        let texts = ranges.map(|ranges| format!("{UUID}:{ranges}"));
        let texts = texts.into_iter().chain(["0-1-9", "0-1-10", "0-2-8", ""].map(String::from));
        let all = Vec::from_iter(texts.map(LogPosition));
        let pairs = all.iter().flat_map(|one| all.iter().map(move |goal| (one, goal)));
        let found = Vec::from_iter(pairs.filter(|(one, goal)| Gtids::is_plainly_before(one, goal)));
        let read = |position: &LogPosition| Gtids::parse(&position.0).unwrap();
        assert!(found.iter().all(|(one, goal)| !read(one).includes(&read(goal))));
        assert_eq!(found.len(), 3);
    }

    #[test]
    fn mariadb_counts_by_domain_whatever_the_server() {
        let at = |text| Gtids::parse(text).unwrap();
        assert!(at("0-2-10,1-1-3").includes(&at("0-1-9")));
        assert!(!at("0-2-10").includes(&at("0-1-9,1-1-1")));
        assert!(at("").includes(&at("")) && Gtids::parse("0/16B3748").is_err());
    }
}
