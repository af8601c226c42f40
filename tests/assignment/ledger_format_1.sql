-- A ledger as format 1 was first written. Every later release must open and verify it unchanged.
BEGIN TRANSACTION;
CREATE TABLE seriatim_entries (
	entry INTEGER NOT NULL CHECK (entry > 0),
	recorded_at TEXT NOT NULL,
	claim_id TEXT NOT NULL,
	round INTEGER NOT NULL,
	adjuster_id TEXT,
	queue TEXT,
	previous_adjuster_id TEXT,
	actor TEXT,
	rationale TEXT NOT NULL,
	claim TEXT NOT NULL,
	conflicted TEXT NOT NULL,
	unscreened TEXT NOT NULL,
	snapshot TEXT,
	hash TEXT NOT NULL,
	PRIMARY KEY (entry),
	UNIQUE (claim_id, round),
	CHECK ((adjuster_id IS NULL) <> (queue IS NULL))
);
INSERT INTO "seriatim_entries" VALUES(1,'2026-12-31T04:37:16+00:00','007',1,'A1',NULL,NULL,NULL,'Lowest load of 1 eligible (1 of 3); licensed in TX until 2026-12-31','{"catastrophe":null,"claim_id":"007","estimate":20000.25,"loss_state":"TX","preferred_skills":["roof"],"reported_at":"2026-09-01T08:00:00","required_skills":["flood"],"severity":3}','[]','[]','6958b23762074ba0ab90139e8f7a54f0ffaa651245991fb58b2b9105b673f0d8','33df5cb6c87aaa14dc35e0dabbc200a96469733894ae57e4255d823db5552606');
INSERT INTO "seriatim_entries" VALUES(2,'2026-12-31T04:37:16+00:00','=1',1,'Zoë',NULL,NULL,NULL,'Lowest load of 1 eligible (0 of 2); licensed in TX','{"catastrophe":null,"claim_id":"=1","estimate":null,"loss_state":"TX","preferred_skills":[],"reported_at":"2026-09-01T08:00:00","required_skills":[],"severity":2}','["A1"]','[]','6958b23762074ba0ab90139e8f7a54f0ffaa651245991fb58b2b9105b673f0d8','8b2c30fb4ac5b5ff5b886493240c8979613faec9d85f432b41c49f45bf05fa29');
INSERT INTO "seriatim_entries" VALUES(3,'2026-12-31T04:37:16+00:00','ida',1,'Zoë',NULL,NULL,NULL,'Lowest load of 1 eligible (1 of 2); licensed in LA for ida','{"catastrophe":"ida","claim_id":"ida","estimate":null,"loss_state":"LA","preferred_skills":[],"reported_at":"2026-09-01T08:00:00","required_skills":[],"severity":0}','[]','[]','6958b23762074ba0ab90139e8f7a54f0ffaa651245991fb58b2b9105b673f0d8','30fb798fd8779bef8de53f71d34e2b584ffc560a269193bd674acbe1a67abc00');
INSERT INTO "seriatim_entries" VALUES(4,'2026-12-31T04:37:16+00:00','la',1,NULL,'no_eligible_adjuster',NULL,NULL,'Lacks a Louisiana licensee','{"catastrophe":null,"claim_id":"la","estimate":null,"loss_state":"LA","preferred_skills":[],"reported_at":"2026-09-01T08:00:00","required_skills":[],"severity":0}','[]','[]','6958b23762074ba0ab90139e8f7a54f0ffaa651245991fb58b2b9105b673f0d8','994f2920c3801814bba803cc365437aae07fae4da18283d43da26fd8188f57a4');
INSERT INTO "seriatim_entries" VALUES(5,'2026-12-31T04:37:16+00:00','o''co',1,'A1',NULL,NULL,NULL,'Lowest load of 1 eligible (2 of 3); CO is exempt from licensing','{"catastrophe":null,"claim_id":"o''co","estimate":null,"loss_state":"CO","preferred_skills":[],"reported_at":"2026-09-01T08:00:00","required_skills":[],"severity":0}','[]','[]','6958b23762074ba0ab90139e8f7a54f0ffaa651245991fb58b2b9105b673f0d8','f69d1e402f92c8c3d2a7ae6a7354a517ba32ba2f1ef8b53c3f0bc1e389f77f90');
INSERT INTO "seriatim_entries" VALUES(6,'2026-12-31T04:37:16+00:00','tx',1,NULL,'at_capacity',NULL,NULL,'Lacks a Texas licensee who is qualified and below capacity','{"catastrophe":null,"claim_id":"tx","estimate":null,"loss_state":"TX","preferred_skills":[],"reported_at":"2026-09-01T08:00:00","required_skills":[],"severity":0}','[]','[]','6958b23762074ba0ab90139e8f7a54f0ffaa651245991fb58b2b9105b673f0d8','2ed6c1e3c8ed7a1cc1adaee0c1ab72066a84b0a08e80ccec6b7dfc9ed3cd0fd2');
INSERT INTO "seriatim_entries" VALUES(7,'2026-12-31T04:37:16+00:00','down',1,NULL,'facts_unavailable',NULL,NULL,'Lacks facts from conflicts: HTTP 404','{"catastrophe":null,"claim_id":"down","estimate":null,"loss_state":"TX","preferred_skills":[],"reported_at":"2026-09-01T08:00:00","required_skills":[],"severity":0}','[]','[]',NULL,'764cc852ea4bc7db1bbaeca5440dc639fbd84e342665ecb6d9d04370f3148093');
INSERT INTO "seriatim_entries" VALUES(8,'2026-12-31T04:37:16+00:00','la',2,NULL,'facts_unavailable',NULL,NULL,'Lacks facts from conflicts: HTTP 404','{"catastrophe":null,"claim_id":"la","estimate":null,"loss_state":"LA","preferred_skills":[],"reported_at":"2026-09-01T08:00:00","required_skills":[],"severity":0}','[]','[]',NULL,'6f53a6a09c5caf422f2a75d44404b4da90ba1d4335bf6cd09f504ba0afff7745');
INSERT INTO "seriatim_entries" VALUES(9,'2026-12-31T04:37:16+00:00','tx',2,NULL,'facts_unavailable',NULL,NULL,'Lacks facts from conflicts: HTTP 404','{"catastrophe":null,"claim_id":"tx","estimate":null,"loss_state":"TX","preferred_skills":[],"reported_at":"2026-09-01T08:00:00","required_skills":[],"severity":0}','[]','[]',NULL,'b44ea2a84c7070a5ff25598e6007fabc1cf337ab777c35134072a0450ffedb38');
INSERT INTO "seriatim_entries" VALUES(10,'2026-12-31T04:37:16+00:00','007',2,'B2',NULL,'A1','supervisor','Moved from A1 by supervisor: the insured asked; licensed in TX; overrides: lacks a required skill, on leave','{"catastrophe":null,"claim_id":"007","estimate":20000.25,"loss_state":"TX","preferred_skills":["roof"],"reported_at":"2026-09-01T08:00:00","required_skills":["flood"],"severity":3}','[]','[]','36d7a914bad36a7d5ffb5ec9d71f4a85202ac99b4c18339996e0e0ef7d4d82c5','dc7e3262d91d23c8655a4eb63cc278b5719302f1d0ef41eeeb238ba066436b96');
INSERT INTO "seriatim_entries" VALUES(11,'2026-12-31T04:37:17+00:00','down',2,'A1',NULL,NULL,NULL,'Lowest load of 1 eligible (0 of 3); licensed in TX until 2026-12-31','{"catastrophe":null,"claim_id":"down","estimate":null,"loss_state":"TX","preferred_skills":[],"reported_at":"2026-09-01T08:00:00","required_skills":[],"severity":0}','[]','["B2"]','f0f2990acc63f9318ee17daf708359c3656341324717e9fbc673968455490a73','420ccc90727e1cbc843e5e9214690b4dede2570a755e5f73813318aa42da753e');
INSERT INTO "seriatim_entries" VALUES(12,'2026-12-31T04:37:17+00:00','la',3,NULL,'no_eligible_adjuster',NULL,NULL,'Lacks a Louisiana licensee','{"catastrophe":null,"claim_id":"la","estimate":null,"loss_state":"LA","preferred_skills":[],"reported_at":"2026-09-01T08:00:00","required_skills":[],"severity":0}','[]','[]','f0f2990acc63f9318ee17daf708359c3656341324717e9fbc673968455490a73','761736700e2c21d79b35f5d79cdd3dc4089b63dedc0e61c7116b7e174d8366f2');
INSERT INTO "seriatim_entries" VALUES(13,'2026-12-31T04:37:17+00:00','tx',3,'B2',NULL,NULL,NULL,'Lowest load of 2 eligible (1 of 9); licensed in TX','{"catastrophe":null,"claim_id":"tx","estimate":null,"loss_state":"TX","preferred_skills":[],"reported_at":"2026-09-01T08:00:00","required_skills":[],"severity":0}','[]','[]','f0f2990acc63f9318ee17daf708359c3656341324717e9fbc673968455490a73','d05765d44812a618e1fec3c53d0913c16c0fce2f8976df6678039823f4239de6');
CREATE TABLE seriatim_facts (
	hash TEXT NOT NULL,
	body TEXT NOT NULL,
	PRIMARY KEY (hash)
);
INSERT INTO "seriatim_facts" VALUES('d9123d0921b9b8b82b99b377f0092630e29cedb139d185dad75f6b45b07b34ec','[{"adjuster_id":"A1","expires":"2026-12-31","starts":"2026-01-01","state":"TX"},{"adjuster_id":"B2","state":"TX"},{"adjuster_id":"Zo\u00eb","catastrophe":"ida","state":"LA"},{"adjuster_id":"Zo\u00eb","state":"TX"}]');
INSERT INTO "seriatim_facts" VALUES('7d6756e0a1c800e6b24330e555455e07caf11deceda46416692fb202a4f61888','[{"adjuster_id":"A1","capacity":3,"open_claims":1},{"adjuster_id":"B2","capacity":9,"leave":[{"ends":"2026-09-04","starts":"2026-09-01"}],"open_claims":0},{"adjuster_id":"Zo\u00eb","capacity":2,"open_claims":0}]');
INSERT INTO "seriatim_facts" VALUES('d097b7ca1ebeb3ad125a4447437002453e7933e58fc005dede14a55070f8a2cf','[{"adjuster_id":"A1","authority":50000.0,"skills":["flood","roof"]},{"adjuster_id":"B2","authority":1000000.0},{"adjuster_id":"Zo\u00eb","authority":10000.5,"skills":["flood"]}]');
INSERT INTO "seriatim_facts" VALUES('6958b23762074ba0ab90139e8f7a54f0ffaa651245991fb58b2b9105b673f0d8','{"exempt_states":["CO"],"fetched_at":"2026-12-31T04:37:16+00:00","licenses":"d9123d0921b9b8b82b99b377f0092630e29cedb139d185dad75f6b45b07b34ec","licenses_as_of":"2026-09-03","on":"2026-09-04","rules":1,"skills":"d097b7ca1ebeb3ad125a4447437002453e7933e58fc005dede14a55070f8a2cf","workload":"7d6756e0a1c800e6b24330e555455e07caf11deceda46416692fb202a4f61888"}');
INSERT INTO "seriatim_facts" VALUES('36d7a914bad36a7d5ffb5ec9d71f4a85202ac99b4c18339996e0e0ef7d4d82c5','{"exempt_states":[],"fetched_at":"2026-12-31T04:37:16+00:00","licenses":"d9123d0921b9b8b82b99b377f0092630e29cedb139d185dad75f6b45b07b34ec","licenses_as_of":"2026-09-03","on":"2026-09-04","rules":1,"skills":"d097b7ca1ebeb3ad125a4447437002453e7933e58fc005dede14a55070f8a2cf","workload":"7d6756e0a1c800e6b24330e555455e07caf11deceda46416692fb202a4f61888"}');
INSERT INTO "seriatim_facts" VALUES('9ee61faaa264c9bf2cf9fddf5a35e1340851f011d266b0b3d1bac70d427d437a','[{"adjuster_id":"A1","capacity":3,"ledger_through":6,"open_claims":1},{"adjuster_id":"B2","capacity":9,"leave":[{"ends":"2026-09-04","starts":"2026-09-01"}],"open_claims":0},{"adjuster_id":"Zo\u00eb","capacity":2,"open_claims":0}]');
INSERT INTO "seriatim_facts" VALUES('f0f2990acc63f9318ee17daf708359c3656341324717e9fbc673968455490a73','{"exempt_states":[],"fetched_at":"2026-12-31T04:37:17+00:00","licenses":"d9123d0921b9b8b82b99b377f0092630e29cedb139d185dad75f6b45b07b34ec","licenses_as_of":"2026-09-03","on":"2026-09-05","rules":1,"skills":"d097b7ca1ebeb3ad125a4447437002453e7933e58fc005dede14a55070f8a2cf","workload":"9ee61faaa264c9bf2cf9fddf5a35e1340851f011d266b0b3d1bac70d427d437a"}');
CREATE TABLE seriatim_ledger (
	format INTEGER NOT NULL,
	PRIMARY KEY (format)
);
INSERT INTO "seriatim_ledger" VALUES(1);
CREATE TABLE seriatim_outbox (
	published_through INTEGER NOT NULL
);
INSERT INTO "seriatim_outbox" VALUES(6);
CREATE TRIGGER seriatim_facts_no_update BEFORE update ON seriatim_facts BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER seriatim_facts_no_delete BEFORE delete ON seriatim_facts BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER seriatim_entries_no_update BEFORE update ON seriatim_entries BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
CREATE TRIGGER seriatim_entries_no_delete BEFORE delete ON seriatim_entries BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END;
COMMIT;
