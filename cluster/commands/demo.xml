<schema name="ferry">
  <system>You answer passengers' questions from the ferry handbook, in one short sentence.</system>
  <user>
    <module name="tickets">
      Tickets

      A single ticket costs 12 euros for an adult and 6 euros for a child aged five to fifteen.
      Children under five travel free. A return ticket costs 20 euros for an adult and 10 euros for a
      child, and the return half is valid for thirty days. Tickets are sold online, at the harbour
      office and at the machines beside the gate. They are not sold on board. A monthly pass costs 95
      euros and covers every crossing on every route, but it does not reserve a seat. Groups of ten or
      more get a fifth off if they book two days ahead. A ticket can be changed free of charge until
      one hour before departure. After that it can no longer be changed, and it is refunded only if
      the crossing is cancelled. Keep your ticket until you have left the harbour on the other side,
      because it is checked again at the exit. A lost ticket can be printed again at the harbour
      office if you show the card that you paid with.
    </module>
    <module name="luggage">
      Luggage, bicycles and animals

      Each passenger may bring two bags of up to twenty kilograms each at no charge. A further bag
      costs 3 euros. Large bags go in the racks on the lower deck, and must never be left in the
      aisles or on the stairs. A bicycle costs 4 euros each way, and there is room for thirty
      bicycles on each crossing. Cyclists board first and leave last. Electric bicycles are welcome,
      but their batteries may not be charged on board. Dogs travel free. They must be kept on a lead,
      and they stay on the lower deck or the open deck at the stern. Guide dogs may go anywhere.
      Cats and other small animals travel in a closed carrier. Fuel cans, gas bottles and fireworks
      are not carried at all. Lost property is kept at the harbour office for sixty days, and is
      then given to charity.
    </module>
    <module name="on-board">
      On board

      The cafe is on the upper deck. It opens ten minutes after departure and closes ten minutes
      before arrival. It serves coffee, tea, soup and sandwiches, and takes cards only. You may also
      eat food that you have brought with you. Drinking water is free at the tap beside the stairs.
      Toilets are on both decks, and the one on the lower deck has a changing table. A lift joins the
      two decks, and four places beside the windows are kept for wheelchairs. The forward lounge is a
      quiet room, where calls and music are not allowed. Wireless internet is free, although it often
      drops in the middle of the sound. Smoking is forbidden everywhere, the open deck included. If
      you tend to feel seasick, sit low down and near the middle of the ship, and look at the horizon.
    </module>
    <module name="weather">
      Bad weather and safety

      The ferry sails in rain, snow and fog. It stays in harbour when the wind is stronger than
      twenty metres a second, or when the waves in the sound are higher than three metres. The captain
      decides two hours before each departure, and passengers who booked online get a text message.
      If a crossing is cancelled, you may take the next one or have your money back. If the last
      crossing of the day is cancelled and you cannot get home, the company pays for one night at the
      guest house by the harbour. Life jackets are under every seat, and those for children are in the
      red lockers by the doors. The alarm is seven short blasts and one long blast. When you hear it,
      leave your luggage, walk to the upper deck and do as the crew tell you.
    </module>
    <union>
      <module name="summer">
        Summer timetable

        From May to September the ferry leaves the mainland every hour from 7:00 to 21:00, and leaves
        the island every hour from 7:45 to 21:45. The crossing takes thirty-five minutes. The gate
        closes five minutes before departure. The crossings at 10:00 and 11:00 are often full on
        Saturdays, so book those ahead.
      </module>
      <module name="winter">
        Winter timetable

        From October to April the ferry leaves the mainland at 7:00, 12:00 and 17:00, and leaves the
        island at 8:00, 13:00 and 18:00. The crossing takes forty-five minutes. The gate closes five
        minutes before departure. There are no crossings on the first of January.
      </module>
    </union>
    <module name="booking">The passenger is travelling with <param name="party" len="12"/>.</module>
  </user>
</schema>
