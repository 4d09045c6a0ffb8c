//! The target's cascade takes no row that the source still has.

use crate::postgres::Migration;

const PETS: &str = "
    CREATE TABLE owners (login text PRIMARY KEY, id int NOT NULL UNIQUE);
    CREATE TABLE pets (pet int PRIMARY KEY, owner int REFERENCES owners (id) ON DELETE CASCADE);
    CREATE TABLE visits (pet int REFERENCES pets ON DELETE CASCADE, n int, PRIMARY KEY (pet, n));
    INSERT INTO owners VALUES ('ann', 1), ('bob', 2), ('cyd', 3);
    INSERT INTO pets VALUES (1, 1), (2, 1), (3, 2), (4, 3);
    INSERT INTO visits VALUES (1, 1), (2, 1), (3, 1), (4, 1)";

#[test]
#[ignore = "needs PostgreSQL"]
fn children_stay_when_only_their_parents_key_changes() {
    let job = Migration::new(PETS);
    job.run();
    // Beside the new key, one child goes, one arrives, and one leaves a parent that is deleted.
    job.source.execute(
        "UPDATE owners SET login = 'anna' WHERE id = 1; DELETE FROM pets WHERE pet = 2;
         UPDATE pets SET owner = 1 WHERE pet = 3; DELETE FROM owners WHERE id IN (2, 3)",
    );
    job.run();
    assert_eq!(job.target.rows("SELECT login, id FROM owners"), ["anna|1"]);
    assert_eq!(job.target.rows("SELECT pet, owner FROM pets ORDER BY pet"), ["1|1", "3|1"]);
    assert_eq!(job.target.rows("SELECT pet, n FROM visits ORDER BY pet"), ["1|1", "3|1"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_delete_that_only_the_target_would_cascade_stays_a_letter() {
    let job = Migration::new(
        "CREATE TABLE teams (id int PRIMARY KEY); CREATE TABLE team (team int PRIMARY KEY, up int);
         INSERT INTO teams VALUES (1), (2); INSERT INTO team VALUES (1, 1), (2, 2)",
    );
    job.target
        .alter("ALTER TABLE team ADD FOREIGN KEY (up) REFERENCES teams (id) ON DELETE CASCADE");
    job.run();
    job.source.execute("DELETE FROM teams WHERE id = 1");
    job.call("run").expect(3);
    assert_eq!(job.target.rows("SELECT t.team FROM team AS t ORDER BY 1"), ["1", "2"]);

    job.source.execute("DELETE FROM team WHERE up = 1");
    job.run();
    assert_eq!(job.target.rows("SELECT id FROM teams"), ["2"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn children_stay_when_a_keyless_parent_is_numbered_anew() {
    let job = Migration::new(
        "CREATE TABLE codes (code int UNIQUE);
         CREATE TABLE uses (id int PRIMARY KEY, code int REFERENCES codes (code) ON DELETE CASCADE);
         INSERT INTO codes VALUES (1), (2), (3); INSERT INTO uses VALUES (1, 1), (2, 2), (3, 3)",
    );
    job.run();
    job.source.execute("DELETE FROM codes WHERE code = 1");
    job.run();
    assert_eq!(job.target.rows("SELECT code FROM codes ORDER BY code"), ["2", "3"]);
    assert_eq!(job.target.rows("SELECT id FROM uses ORDER BY id"), ["2", "3"]);
}
