// What the console starts with. The island is invented, so a model must read to answer.

export const DOCUMENTS = [
  `The Varrow ferry. The ferry to the island of Varrow leaves from Pier 3 at 7:40 and 15:10 every day, and the crossing takes fifty minutes. A return ticket costs 18 crowns, and children under six travel free. Bicycles are carried on the lower deck at no charge, but cars must stay on the mainland. The cafe on board sells coffee, soup and cinnamon buns. In winds above force seven the crossing is cancelled, and tickets stay valid for a week. The last boat back leaves the island at 18:30. Passengers who miss it can sleep in the harbour hostel, which keeps four beds free for them.`,
  `The Varrow lighthouse. The lighthouse stands on the northern cliff, a walk of half an hour from the harbour. It was built of grey granite in 1874, after three ships were wrecked in a single winter. The tower is 41 metres tall, and 212 steps lead up to the lamp room. Its light flashes twice every fifteen seconds and can be seen from twenty miles away. The last keeper left in 1986, when the lamp was made automatic. The keeper's cottage is now a small museum of charts, lenses and logbooks. It is open from Tuesday to Sunday, and entry is free.`,
  `Birds of Varrow. About nine thousand puffins nest on the western slopes of the island. They arrive in April, lay one egg in a burrow, and leave for the open sea in August. The best time to watch them is the early evening, when they return with fish for their chicks. Visitors must keep to the marked path, because the burrows collapse easily, and dogs are not allowed beyond the stone wall. Terns and eider ducks breed on the southern beach, and grey seals rest on the rocks below it at low tide. The warden lends binoculars from the green hut by the gate.`,
];

export const QUESTION = "In what year was the lighthouse built?";

export const SCHEMA_NAME = "varrow";

export const exampleSchema = (name) => `<schema name="${name}">
  <system>You answer visitors' questions about the island of Varrow, briefly.</system>
  <user>
    <module name="ferry">
      ${DOCUMENTS[0]}
    </module>
    <union>
      <module name="lighthouse">
        ${DOCUMENTS[1]}
      </module>
      <module name="birds">
        ${DOCUMENTS[2]}
      </module>
    </union>
    <module name="visit">I am visiting in <param name="month" len="12"/>.</module>
  </user>
</schema>
`;

export const PROMPT = `<!-- First save the example under Schemas. -->
<prompt schema="varrow">
  <ferry/>
  <birds/>
  <visit month="June"/>
  <user>When should I watch the puffins?</user>
</prompt>`;
