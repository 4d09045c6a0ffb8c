//! Transactions that have written and are still open. One of them could commit after the proof,
//! so a source that does not show them is not cut over.

use std::collections::BTreeSet;

use super::Halt;
use crate::db::driver::OpenWrites;
use crate::ops::verify::sides::Sides;

#[derive(Default)]
pub struct Writers {
    /// Where the server does not name tables: the transactions that were open at the first call, by
    /// shard. They count whatever database their session uses. Later ones count only if it is this.
    first: Option<BTreeSet<(Option<String>, String)>>,
}

impl Writers {
    /// Their tables or connections, for people.
    pub async fn find(&mut self, sides: &Sides) -> Result<BTreeSet<String>, Halt> {
        let (mut open, mut seen) = (BTreeSet::new(), BTreeSet::new());
        for shard in &sides.shards {
            match shard.driver.open_writes(&shard.catalog).await? {
                OpenWrites::Tables(mut tables) => {
                    tables.retain(|table| sides.member(&shard.name, table).is_some());
                    open.extend(tables.iter().map(|table| format!("{table}, uncommitted")));
                }
                OpenWrites::Transactions(transactions) => {
                    for transaction in transactions {
                        let id = (shard.name.clone(), transaction.id);
                        let is_first = self.first.as_ref().is_none_or(|first| first.contains(&id));
                        if is_first || !transaction.is_elsewhere {
                            open.insert(transaction.description);
                        }
                        seen.insert(id);
                    }
                }
                OpenWrites::Replica { remedy } => {
                    return Err(Halt::Obstacle(format!(
                        "the source is a replica, which does not show its primary's open \
                         transactions; {remedy}"
                    )));
                }
                OpenWrites::Hidden { grant } => {
                    return Err(Halt::Obstacle(format!(
                        "the source does not show open transactions to the job's user, and one \
                         could commit after the proof; run {grant}"
                    )));
                }
            }
        }
        self.first.get_or_insert(seen);
        Ok(open)
    }
}
